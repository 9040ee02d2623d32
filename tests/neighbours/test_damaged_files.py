"""A file that is damaged between requests harms only its own lease."""

import os

from api.client import refused
from api.routes import both_ports, lane_only
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb


def shorten(path):
    os.truncate(path, path.stat().st_size - 1)


def replace(path):
    """As an editor or `mv` would."""
    substitute = path.with_name(f"{path.name}.new")
    substitute.write_bytes(bytes(path.stat().st_size))
    substitute.rename(path)


@both_ports
def test_a_lease_goes_on_in_its_own_memory_when_its_file_is_replaced(client, daemon):
    lease = client.lease()
    replace(lease.path)
    client.assert_works(lease)
    assert not any(lease.path.read_bytes())
    client.release(lease)
    wait_until(lambda: not daemon.files() and not daemon.registrations())


@both_ports
def test_only_the_damaged_lease_is_lost(client, other, daemon):
    damaged, sound, theirs = client.lease(), client.lease(), other.lease()
    client.assert_works(damaged)
    io = {"inputs": sound.io(1)["inputs"], "outputs": damaged.io(1)["outputs"]}
    shorten(damaged.path)

    with refused("LEASE_LOST", "truncated", damaged.path) as error:
        client.infer("echo", **io)
    assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
    assert list(next(client.events).leases_lost.lease_ids) == [damaged.id]
    client.assert_works(sound)
    other.assert_works(theirs)

    client.release(damaged)
    wait_until(lambda: len(daemon.registrations()) == 2)
    wait_until(lambda: set(daemon.files()) == {sound.path, theirs.path})


@lane_only
def test_a_file_truncated_while_its_request_waits_never_reaches_triton(
    make_daemon, connect, triton, gate
):
    triton.load("slow")
    client = connect(make_daemon(config={"models": {"slow": {"max_in_flight": 1}}}))
    ahead = client.hold(gate, "slow", {"INPUT0": [1] * 4})
    lease = client.lease()
    queued = client.submit("slow", **lease.io(2))
    os.truncate(lease.path, 0)
    gate.open()

    ahead.result()
    with refused("LEASE_LOST", "truncated"):
        queued.result()
    assert len(triton.journal("slow")) == 1
    client.assert_works()
