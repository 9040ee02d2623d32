"""Memory that was granted is there; and if someone damages it, only that lease suffers."""

import os

import pytest

from api.client import MIB, refused
from api.namespaces import SHM_OF, with_own_mounts
from api.routes import both_ports, lane_only
from api.tensors import assert_same
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb


@pytest.fixture
def small_shm():
    """A wrapper that gives a daemon a /dev/shm of its own, of 8 MiB."""
    return with_own_mounts(SHM_OF.format("8m"))


@lane_only
def test_a_full_dev_shm_is_a_refusal(make_triton, make_daemon, connect, small_shm):
    beyond_dev_shm = {"limits": {"total": {"memory": "1GiB"}}}
    daemon = make_daemon(make_triton(start=False), wrapper=small_shm, config=beyond_dev_shm)
    client, other = connect(daemon), connect(daemon)
    (first,) = other.call("Lease", byte_size=6 * MIB).leases

    with refused("OUT_OF_MEMORY", "/dev/shm", "4 MiB"):
        client.call("Lease", byte_size=4 * MIB)
    assert client.status().memory[0].refused == 1
    assert next(other.events).HasField("trim")

    other.call("Write", lease_id=first.id, data=b"x" * (6 * MIB))
    other.call("Release", lease_id=first.id)
    wait_until(lambda: not client.status().leases)
    assert client.call("Lease", byte_size=7 * MIB).leases


@lane_only
def test_a_triton_with_another_dev_shm_is_named_as_the_cause(make_daemon, connect, small_shm):
    daemon = make_daemon(wrapper=small_shm, start=False).start(wait_for_upstream=False)
    client = connect(daemon)
    assert client.call("Ready", wait_us=60_000_000).ready
    for meanwhile in False, True:
        with refused("REGISTRATION_FAILED", "/dev/shm"):
            client.call("Lease", byte_size=64, register_meanwhile=meanwhile)
    wait_until(lambda: not client.status().leases)

    # An output that would have come in a lease must not be lost for want of one.
    values = list(range(3 * MIB))
    result = client.infer("echo", {"INPUT0": values})
    assert not result.response.leases
    assert_same(result["OUTPUT0"], values)


def truncate(path):
    path.open("w").close()


def truncate_and_regrow(path):
    size = path.stat().st_size
    truncate(path)
    os.truncate(path, size)


@both_ports
@pytest.mark.parametrize("damage", [truncate, truncate_and_regrow])
def test_a_truncated_lease_is_lost_and_triton_lives(client, daemon, damage):
    damaged, sound = client.lease(), client.lease()
    client.assert_works(damaged)
    io = damaged.io(1)
    damage(damaged.path)

    with refused("LEASE_LOST") as error:
        client.infer("echo", **io)
    assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
    assert list(next(client.events).leases_lost.lease_ids) == [damaged.id]
    assert client.lease_status(damaged).state == "lost"
    with refused("LEASE_LOST"):
        client.call("Write", lease_id=damaged.id, data=b"x")

    client.assert_works(sound)
    client.release(damaged)
    wait_until(lambda: daemon.files() == [sound.path] and len(daemon.registrations()) == 1)


def test_reading_a_truncated_lease_is_an_error(client):
    lease = client.lease()
    truncate(lease.path)
    with refused("LEASE_LOST"):
        client.call("Read", slice=lease.slice())


@lane_only
def test_a_replaced_file_is_never_registered(make_triton, make_daemon, connect):
    triton = make_triton(["echo"], start=False)
    daemon = make_daemon(triton)
    client = connect(daemon)
    lease = client.lease()
    lease.path.unlink()
    lease.path.write_bytes(bytes(lease.info.byte_size))
    triton.start()
    daemon.wait_for_upstream()

    with refused("LEASE_LOST"):
        client.infer("echo", **lease.io(1))
    assert not daemon.registrations()
    lease.path.unlink(missing_ok=True)
