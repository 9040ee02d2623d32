"""Cancelling a unary call can crash Triton before 2.59, and is no fence on any version."""

from api.client import refused
from api.unsettled import assert_unsettled, time_out
from contract.releases import MISSING_MARKS, Release, on
from support import DEADLINE, wait_until

MODELS = ["slow"]
WITH_SHM = ("--allow-client-shm=true",)


@on(MISSING_MARKS, Release("2.100.0dev", WITH_SHM), Release("3.0.0", WITH_SHM))
def test_a_newer_triton_is_told_of_a_cancel_and_the_region_is_fenced(upstream, client, gate):
    lease = client.lease()
    client.hold(gate, "slow", **lease.io(1), number=1).cancel()
    assert upstream.cancelled.wait(DEADLINE)

    wait_until(lambda: upstream.calls["SystemSharedMemoryUnregister"] >= 2)
    assert client.lease_status(lease).registration == "fencing"
    assert_unsettled(client, 1)
    with refused("SLICE_BUSY"):
        client.call("Read", slice=lease.slice(64, 16))

    gate.open()
    client.call("Settle", number=1)
    assert lease.holds_output(1)
    client.assert_works(lease)
    assert client.status().counters.registrations == 2


@on(Release("2.58.0"), Release("2.6.0"), Release("unheard of"))
def test_an_older_triton_is_never_told_of_a_cancel(upstream, client, gate):
    lease = client.lease()
    client.hold(gate, "slow", **lease.io(1), number=1).cancel()
    assert_unsettled(client, 1)
    gate.open()
    client.call("Settle", number=1)
    assert not upstream.cancelled.is_set()
    client.assert_works(lease)
    assert client.status().counters.registrations == 1


@on(Release("2.59.0"))
def test_a_timeout_cancels_nothing_upstream(upstream, client, gate):
    number, _ = time_out(client, gate, client.lease(), 1)
    assert_unsettled(client, number)
    gate.open()
    client.call("Settle", number=number)
    assert not upstream.cancelled.is_set()
