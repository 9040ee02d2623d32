"""A program's host regions outlive a restart of Triton or of the daemon, if its files do."""

import signal

import pytest
from tritonclient.grpc import InferenceServerException

from dropin.app import fails
from dropin.memory import PAGE
from dropin.watching import registrations_of, session_of, wait_for_requests
from support import wait_until

MODELS = ["slow", "running_sum"]
ENDINGS = pytest.mark.parametrize(
    "ending", [signal.SIGKILL, signal.SIGUSR2], ids=lambda it: it.name
)


def reconnect(app):
    """gRPC fails calls at once while it has no connection, as it does with Triton itself."""

    def answers():
        try:
            return app.call("is_server_ready")
        except InferenceServerException:
            return False

    wait_until(answers, "the program to reach Triton again")


def test_regions_are_registered_again_in_a_new_triton(make_triton, make_daemon, open_app):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=True)
    app = open_app(daemon)
    kept = app.register("kept", app.files.create(2 * PAGE), PAGE, PAGE)
    replaced, unlinked = app.region("replaced"), app.region("unlinked")
    requests = {region.name: region.io(7) for region in (replaced, unlinked)}

    triton.kill()
    with fails("UNAVAILABLE"):
        app.assert_works(kept)
    with fails("UNAVAILABLE"):
        app.client.get_model_metadata("echo")
    replaced.file.replace()
    unlinked.file.path.unlink()
    triton.start()
    reconnect(app)

    app.assert_works(kept)
    for name, request in requests.items():
        with fails(None, f"'{name}'"):
            app.infer("echo", **request)
    assert replaced.file.read(0, PAGE) == bytes(PAGE)
    app.unregister("replaced")
    app.assert_works(app.register("replaced", replaced.file))


def test_regions_outlive_a_neighbours_unregister_all(app, triton):
    region, stream = app.region(), app.stream()
    triton.unregister_all()
    app.assert_works(region)
    triton.unregister_all()
    stream.send("echo", **region.io(7))
    stream.take()
    assert region.holds_output(7)


@ENDINGS
def test_names_and_sequences_outlive_the_daemon(app, daemon, triton, ending):
    file = app.files.create(2 * PAGE)
    regions = app.register("low", file, PAGE), app.register("high", file, 100, PAGE)
    app.region("unregistered")
    app.unregister("unregistered")
    before = app.client.get_system_shared_memory_status()
    app.step("running_sum", 5, 1, start=True)

    for _ in range(2):
        daemon.restart(ending)
        reconnect(app)
    assert app.client.get_system_shared_memory_status() == before
    for region in regions:
        app.assert_works(region)
    assert app.step("running_sum", 5, 2, end=True) == 3
    assert session_of(daemon)["triton_api"]
    assert not session_of(daemon).get("awaiting_resume")
    assert len(registrations_of(triton, file)) == 1


@ENDINGS
def test_a_file_replaced_between_two_daemons_is_left_alone(app, daemon, triton, ending):
    region = app.region("mine")
    request = region.io(7)
    daemon.end(ending)
    region.file.replace()
    daemon.start()
    reconnect(app)

    with fails(None, "'mine'"):
        app.infer("echo", **request)
    wait_until(lambda: not registrations_of(triton, region.file), "the old registration to go")
    assert region.file.read(0, PAGE) == bytes(PAGE)
    app.unregister("mine")
    app.assert_works(app.register("mine", region.file))


@pytest.mark.parametrize("unlink_files", [False, True])
def test_a_process_that_died_between_two_daemons_is_cleaned_up(
    make_daemon, spawn, files, unlink_files
):
    daemon = make_daemon(config={"triton_api": {"unlink_files": unlink_files}})
    early, late = spawn(daemon), spawn(daemon)
    regions = [worker.register("mine", files.create()) for worker in (early, late)]
    daemon.end(signal.SIGKILL)
    early.kill()
    daemon.start()
    wait_until(lambda: not session_of(daemon, early.pid), "the dead process's session to go")
    assert session_of(daemon, late.pid)

    late.kill()
    daemon.wait_until_empty()
    assert [region.file.path.exists() for region in regions] == [not unlink_files] * 2


def test_a_request_of_the_last_daemon_is_waited_for(app, daemon, gate):
    region = app.region()
    broken = app.hold(gate, "slow", **region.io(1))
    daemon.restart()
    with fails("UNAVAILABLE"):
        broken.result()
    reconnect(app)

    overlapping = app.start("echo", **region.io(2))
    wait_until(lambda: session_of(daemon).get("in_flight"), "the request to arrive")
    assert not region.holds_output(2)
    gate.open()
    overlapping.result()
    wait_for_requests(daemon, 0)
    assert region.holds_output(2)


def test_a_successor_waits_for_a_dead_process_of_the_last_daemon(app, spawn, daemon, files, gate):
    predecessor = spawn(daemon)
    old = predecessor.register("mine", files.create())
    predecessor.leave_waiting(gate, "slow", **old.io(1))
    daemon.end(signal.SIGKILL)
    predecessor.kill()
    daemon.start()

    overlapping = app.start("echo", **app.register("mine", old.file).io(2))
    wait_for_requests(daemon, 1)
    gate.open()
    overlapping.result()
    wait_until(lambda: not session_of(daemon, predecessor.pid), "its session to go")
    assert old.holds_output(2)


def test_an_idle_stream_does_not_hold_up_a_hand_over(app, daemon):
    region, stream = app.region(), app.stream()
    stream.send("echo", **region.io(7))
    stream.take()
    daemon.restart(signal.SIGUSR2)
    with fails("UNAVAILABLE"):
        stream.take()
    reconnect(app)
    app.assert_works(region)


def test_after_a_full_stop_a_program_registers_anew(app, daemon, triton):
    region = app.region("mine")
    daemon.stop()
    assert not registrations_of(triton, region.file)
    daemon.start()
    reconnect(app)
    with fails("NOT_FOUND", "'mine'"):
        app.assert_works(region)
    app.assert_works(app.register("mine", region.file))
