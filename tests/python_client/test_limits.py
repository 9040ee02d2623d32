"""Quotas, waiting for room, and revoking."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import tensorlease
from python_client.helpers import MIB, four, is_mapped, refused
from support import DEADLINE, wait_until
from tensorlease import aio


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(config={"limits": {"per_session": {"leases": 2, "memory": 3_000_000}}})


def assert_gets_its_room(connect, program):
    """The daemon waits only 250 ms for a release, so after a stall a new client starts over."""

    def is_never_refused():
        try:
            program(connect())
        except tensorlease.Error as error:
            assert error.reason in ("OUT_OF_MEMORY", "QUOTA_EXCEEDED"), error
            return False
        return True

    wait_until(is_never_refused)


def test_the_pool_goes_before_a_quota_refuses(connect):
    def program(client):
        kept = client.lease(1)
        client.lease(1).release()
        with client.lease(MIB), refused("QUOTA_EXCEEDED", "limits.per_session.leases"):
            client.lease(MIB)
        kept.release()
        assert client.lease(2_990_000).byte_size == 2_990_000  # Though not if it were rounded up.

    assert_gets_its_room(connect, program)


@pytest.mark.parametrize("kind", ["client.lease", "model.lease", "model.ring", "aio"])
def test_a_lease_waits_for_what_is_released_meanwhile(client, model, kind):
    async def with_asyncio():
        return await aio.Client(client).lease(1, wait=DEADLINE)

    slow, taken = model("slow"), [client.lease(MIB), client.lease(MIB)]
    ask = {
        "client.lease": lambda: client.lease(1, wait=DEADLINE),
        "model.lease": lambda: slow.lease(wait=DEADLINE),
        "model.ring": lambda: slow.ring(1, wait=DEADLINE),
        "aio": lambda: asyncio.run(with_asyncio()),
    }[kind]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(ask)
        wait_until(lambda: client.status().memory[0].waiting, "the lease to wait")
        with refused("QUOTA_EXCEEDED"):  # This takes as long as a lease without `wait` is given.
            client.lease(1)
        assert not waiting.done()
        taken[0].release()
        waiting.result(DEADLINE).release()


def test_a_revoked_lease_is_unmapped_with_its_last_view(client, daemon, model):
    slow = model("slow")
    io, ring = slow.lease(), slow.ring(1)
    view, granted = io.infer(four(1))["OUTPUT0"], io.leases[0]
    with ring.acquire() as slot:
        in_ring = slot.leases[0]
    for lease in (granted, in_ring):
        assert daemon.run("revoke", "--lease", str(lease.id)).returncode == 0
    wait_until(lambda: not is_mapped(in_ring.path), "the lease without a view to be unmapped")
    with refused("LEASE_LOST"):
        io.infer()
    assert view.tolist() == [1] * 4
    del view
    wait_until(lambda: not is_mapped(granted.path), "the other to be unmapped")
    assert ring.acquire().infer(four(2))["OUTPUT0"].tolist() == [2] * 4


def test_a_revoked_client_does_not_come_back(client, daemon, model):
    slow, lease = model("slow"), client.lease(1)
    assert daemon.run("revoke", "--session", str(client.session_id)).returncode == 0
    wait_until(lambda: not is_mapped(lease.path), "its lease to be unmapped")
    daemon.wait_until_empty()
    for use in (client.ready, lease.read, lambda: slow.infer(four(1))):
        with refused("REVOKED"):
            use()


def test_inputs_get_their_lease_when_room_for_outputs_cannot_be_had(connect, triton):
    def program(client):
        identity = client.model("identity_uint8")
        ones = {"INPUT0": np.ones(2 * MIB, np.uint8)}
        for _ in range(2):
            assert identity.infer(ones)["OUTPUT0"].sum() == 2 * MIB

    triton.load("identity_uint8")
    assert_gets_its_room(connect, program)
