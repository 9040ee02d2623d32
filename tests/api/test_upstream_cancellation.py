"""Cancelling a unary call can crash Triton before 2.59, and is no fence on any version."""

import contextlib

import pytest

from api.client import refused
from api.newer_triton import NewerTriton
from api.routes import lane_only
from api.unsettled import assert_unsettled, time_out
from support import DEADLINE, wait_until

MODELS = ["slow"]


@pytest.fixture
def upstream(triton, version):
    with contextlib.closing(NewerTriton(triton.grpc_address, version)) as fake:
        yield fake


@pytest.fixture
def client(upstream, make_daemon, connect, version):
    client = connect(make_daemon(upstream.address))
    wait_until(lambda: client.status().upstream.ready)
    assert client.status().upstream.version == version
    return client


@pytest.mark.parametrize("version", ["2.59.0", "2.100.0dev", "3.0.0"])
def test_a_newer_triton_is_told_of_a_cancel_and_the_region_is_fenced(upstream, client, gate):
    lease = client.lease()
    client.hold(gate, "slow", **lease.io(1), number=1).cancel()
    assert upstream.cancelled.wait(DEADLINE)

    wait_until(lambda: upstream.deferred_unregisters >= 2)
    assert client.lease_status(lease).registration == "fencing"
    assert_unsettled(client, 1)
    with refused("SLICE_BUSY"):
        client.call("Read", slice=lease.slice(64, 16))

    gate.open()
    client.call("Settle", number=1)
    assert lease.holds_output(1)
    client.assert_works(lease)
    assert client.status().counters.registrations == 2


@pytest.mark.parametrize("version", ["2.58.0", "2.6.0", "unheard of"])
def test_an_older_triton_is_never_told_of_a_cancel(upstream, client, gate):
    lease = client.lease()
    client.hold(gate, "slow", **lease.io(1), number=1).cancel()
    assert_unsettled(client, 1)
    gate.open()
    client.call("Settle", number=1)
    assert not upstream.cancelled.is_set()
    client.assert_works(lease)
    assert client.status().counters.registrations == 1


@lane_only
@pytest.mark.parametrize("version", ["2.59.0"])
def test_a_timeout_cancels_nothing_upstream(upstream, client, gate):
    number, _ = time_out(client, gate, client.lease(), 1)
    assert_unsettled(client, number)
    gate.open()
    client.call("Settle", number=number)
    assert not upstream.cancelled.is_set()
