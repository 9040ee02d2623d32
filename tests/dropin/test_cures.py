"""What goes wrong with Triton alone, and does not through the daemon."""

import concurrent.futures
import os

import pytest
from tritonclient.grpc import InferenceServerException

from dropin.app import fails
from dropin.memory import PAGE, room, shared
from dropin.watching import is_mapped_by, registrations_of, session_of, wait_for_requests
from support import wait_until

MODELS = ["slow"]


def sent_upstream(daemon):
    counters = daemon.status()["counters"]
    return sum(int(counters.get(f"{route}_requests", 0)) for route in ("grpc", "http", "stream"))


def time_out(app, gate, **request):
    """Leaves a request at the gate, whose caller has been told that its deadline passed."""
    seconds = 0.2
    while not gate.arrivals:  # On a loaded machine it may expire before it is sent.
        with fails("DEADLINE_EXCEEDED"):
            app.infer("slow", **request, parameters=gate.parameters, client_timeout=seconds)
        seconds *= 2


def cancel(app, gate, **request):
    future = app.hold(gate, "slow", **request)
    future.context.cancel()
    with fails("CANCELLED"):
        future.result()


def cancel_stream(app, gate, **request):
    stream = app.stream()
    stream.send("slow", **request, parameters=gate.parameters)
    gate.wait_for_arrival()
    stream.cancel()


def test_unregistering_straight_after_a_reply_succeeds_and_triton_has_let_go(app, triton):
    file = app.files.create()
    stream = app.stream()
    for turn in range(200):
        region = app.register("mine", file)
        if turn % 2:
            app.assert_works(region)
        else:
            stream.send("echo", **region.io(turn))
            stream.take()
        app.unregister("mine" if turn % 4 < 2 else "")
        assert not is_mapped_by(triton, file)


def test_a_name_can_be_registered_again_while_triton_still_uses_the_old(app, triton, gate):
    region = app.region()
    time_out(app, gate, **region.io(1))
    while app.names():
        with fails("DEADLINE_EXCEEDED"):
            app.client.unregister_system_shared_memory(region.name, client_timeout=0.2)

    overlapping = app.start("echo", **app.register(region.name, region.file).io(2))
    assert concurrent.futures.wait([overlapping], timeout=0.2).not_done
    gate.open()
    overlapping.result()
    assert region.holds_output(2)
    wait_until(lambda: len(registrations_of(triton, region.file)) == 1, "the old one to go")


def test_unregistering_under_a_request_waits_for_it(app, triton, gate):
    region = app.region()
    held = app.hold(gate, "slow", **region.io(7))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        unregistered = thread.submit(app.unregister, region.name)
        wait_until(lambda: not app.names(), "the name to go")
        assert not unregistered.done()
        gate.open()
    unregistered.result()
    assert not is_mapped_by(triton, region.file)
    held.result()
    assert region.holds_output(7)


@pytest.mark.parametrize("offset", [PAGE, 2 * PAGE, 100])
def test_a_registration_at_an_offset_uses_the_right_bytes(app, triton, offset):
    file = app.files.create(4 * PAGE)
    region = app.register("mine", file, PAGE, offset)
    app.assert_works(region)
    with fails("INVALID_ARGUMENT", "Invalid offset + byte size", "'mine'"):
        app.infer("echo", {"INPUT0": [1]}, [region.room("OUTPUT0", PAGE - 3, 4)])
    assert [each["offset"] for each in registrations_of(triton, file)] == [0]


def test_names_on_one_file_share_one_counted_registration(app, triton):
    file = app.files.create(2 * PAGE)
    low, high = app.register("low", file, PAGE), app.register("high", file, PAGE, PAGE)
    app.client.register_system_shared_memory("no slash", file.key.lstrip("/"), 2 * PAGE)
    app.infer("echo", [low.put("INPUT0", [7])], [high.room("OUTPUT0", 0, 4)])
    assert high.holds([7])
    assert len(registrations_of(triton, file)) == 1

    app.unregister("low")
    app.unregister("no slash")
    app.assert_works(high)
    app.unregister("high")
    assert not registrations_of(triton, file)
    assert not is_mapped_by(triton, file)


def test_a_file_that_has_grown_can_take_another_name(app):
    small = app.region("small")
    os.truncate(small.file.path, 3 * PAGE)
    for region in app.register("large", small.file, PAGE, 2 * PAGE), small:
        app.assert_works(region)


def test_a_key_that_names_a_new_file_registers_the_new_file(app):
    old = app.region("old")
    old.file.replace()
    app.assert_works(app.register("new", old.file))


def test_registrations_at_the_same_moment(app, triton):
    file = app.files.create()

    def attempt(name):
        try:
            return app.register(name, file)
        except InferenceServerException as error:
            assert error.status() == "StatusCode.ALREADY_EXISTS"

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        regions = list(filter(None, threads.map(attempt, "abababab")))
    assert sorted(region.name for region in regions) == app.names() == ["a", "b"]
    assert len(registrations_of(triton, file)) == 1


def test_ranges_that_would_crash_triton_never_reach_it(app, daemon):
    region = app.region("mine")
    most = 2**63 - 1
    for offset, size in (2**40, 4), (most, 4), (-4, 4), (-(2**40), 4), (8, most), (8, -4):
        with fails("INVALID_ARGUMENT", "'mine'"):
            app.infer("echo", [shared("INPUT0", [1], "mine", offset, size)])
        with fails("INVALID_ARGUMENT", "'mine'"):
            app.infer("echo", {"INPUT0": [1]}, [room("OUTPUT0", "mine", offset, size)])
    for size, offset in (2 * PAGE, 2**64 - PAGE), (2**64 - 1, PAGE), (2**63, 0):
        with fails("INVALID_ARGUMENT", "'other'"):
            app.client.register_system_shared_memory("other", region.file.key, size, offset)
    assert sent_upstream(daemon) == 0
    app.assert_works(region)


def test_an_empty_tensor_may_lie_in_shared_memory(app):
    region = app.region()
    result = app.infer("echo", [region.put("INPUT0", [])], [region.room("OUTPUT0", 0, 0)])
    assert result.get_output("OUTPUT0").shape == [0]


def test_a_truncated_file_is_an_error_and_not_tritons_death(app, triton):
    region = app.region("mine")
    request = region.io(7)
    os.truncate(region.file.path, 0)
    with fails(None, "'mine'"):
        app.infer("echo", **request)
    assert triton.running

    app.unregister("mine")
    os.truncate(region.file.path, PAGE)
    app.assert_works(app.register("mine", region.file))


@pytest.mark.parametrize("abandon", [time_out, cancel, cancel_stream])
def test_a_request_that_overlaps_an_abandoned_one_waits_for_it(app, daemon, triton, gate, abandon):
    region = app.region()
    alias = app.register("alias", region.file)
    abandon(app, gate, **region.io(1))
    # Until the daemon has heard of it the request is a live one, which others may overlap.
    wait_until(lambda: any(session_of(daemon)["traffic"]["total"].values()), "the abandonment")

    overlapping = app.start("echo", **alias.io(2))
    wait_for_requests(daemon, 2)
    assert not overlapping.done()
    assert not region.holds_output(2)
    gate.open()
    overlapping.result()
    wait_for_requests(daemon, 0)
    assert region.holds_output(2)


def test_a_request_beside_an_abandoned_one_does_not_wait(app, gate):
    region = app.region()
    time_out(app, gate, **region.io(1))
    app.infer("echo", **region.io(2, offset=128))
    assert region.holds_output(2, offset=128)


def test_a_request_that_waits_keeps_its_own_deadline(app, daemon, gate):
    region = app.region()
    time_out(app, gate, **region.io(1))
    with fails("DEADLINE_EXCEEDED"):
        app.infer("echo", **region.io(2), client_timeout=0.2)
    wait_for_requests(daemon, 1)
    gate.open()
    wait_for_requests(daemon, 0)
    assert region.holds_output(1)


def test_a_restarted_worker_waits_for_its_predecessors_request(app, spawn, daemon, files, gate):
    predecessor = spawn(daemon)
    old = predecessor.register("mine", files.create())
    predecessor.leave_waiting(gate, "slow", **old.io(1))
    predecessor.kill()
    wait_until(lambda: session_of(daemon, predecessor.pid)["ended"], "its death to be noticed")

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        done = thread.submit(lambda: app.infer("echo", **app.register("mine", old.file).io(2)))
        assert concurrent.futures.wait([done], timeout=1).not_done
        gate.open()
    done.result()
    wait_until(lambda: not session_of(daemon, predecessor.pid), "its session to go")
    assert old.holds_output(2)
