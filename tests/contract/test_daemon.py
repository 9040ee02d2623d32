"""The daemon's pins, fences and cleanup hold in front of every release that it supports."""

import contextlib

import pytest

from api.client import refused
from api.tensors import assert_same
from api.unsettled import assert_unsettled, time_out
from contract.releases import SUPPORTED, on
from dropin.app import App
from dropin.memory import Files
from support import wait_until

MODELS = ["slow", "repeat"]
pytestmark = on(*SUPPORTED)


@pytest.fixture
def registered(direct, daemon):
    """Gives the names of the leases' regions."""
    return lambda: [name for name in direct.regions(daemon.region_prefix) if ".canary" not in name]


def test_a_lease_stays_pinned_and_registered_until_triton_answers(client, daemon, registered, gate):
    lease = client.lease()
    number, _ = time_out(client, gate, lease, 1)
    with refused("SLICE_BUSY"):
        client.call("Read", slice=lease.slice(64, 16))
    client.call("Release", lease_id=lease.id)
    assert_unsettled(client, number)
    assert client.lease_status(lease).state == "draining"
    assert len(registered()) == 1

    gate.open()
    client.call("Settle", number=number)
    assert lease.holds_output(1)
    wait_until(lambda: not client.status().leases)
    assert (daemon.files(), registered()) == ([], [])


def test_an_abandoned_stream_is_fenced_and_its_lease_gets_a_new_name(client, registered, gate):
    lease = client.lease()
    (old_name,) = registered()
    stream = client.stream("repeat", [lease.put("COUNT", [-1])], (), gate.parameters, number=1)
    gate.wait_for_arrival()
    stream.cancel()
    wait_until(lambda: client.lease_status(lease).registration == "fencing")
    assert_unsettled(client, 1)
    assert registered() == [old_name]

    gate.open()
    client.call("Settle", number=1)
    client.assert_works(lease)
    assert len(registered()) == 1
    assert old_name not in registered()


def test_a_request_of_the_last_daemon_is_fenced(client, daemon, connect, registered, gate):
    lease = client.lease()
    (old_name,) = registered()
    client.hold(gate, "slow", **lease.io(1), number=1)
    daemon.restart()
    wait_until(lambda: daemon.status()["upstream"].get("ready"))

    client = connect(daemon, session=False).resume(client)
    assert_unsettled(client, 1)
    assert registered() == [old_name]
    gate.open()
    client.call("Settle", number=1)
    assert lease.holds_output(1)
    client.assert_works(lease)
    assert len(registered()) == 1
    assert old_name not in registered()


def test_leases_outlive_an_unregister_all_in_mid_request(client, direct, registered, gate):
    idle, busy = client.lease(), client.lease()
    call = client.hold(gate, "slow", **busy.io(1))
    direct.unregister("")
    client.assert_works(idle)

    gate.open()
    assert_same(client.finish(call)["OUTPUT0"], [1] * 4)
    for lease in busy, idle:
        client.assert_works(lease)
    client.close()
    wait_until(lambda: not registered())


def test_an_unregister_in_tritons_own_api_returns_once_triton_has_let_go(daemon, registered):
    with contextlib.ExitStack() as stack:
        files = Files()
        stack.callback(files.clear)
        app = stack.enter_context(contextlib.closing(App(daemon.target, files)))
        for _ in range(20):
            app.assert_works(app.region())
            app.unregister()
            assert registered() == []
