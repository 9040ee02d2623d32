"""What regions and sequences that a program makes by hand gain, over HTTP too."""

import signal
from pathlib import Path

import pytest

from accel.running import requests_of
from support import wait_until

BOTH = pytest.mark.parametrize("kind", ["http", "grpc.aio"])


@pytest.fixture(autouse=True)
def models(triton):
    triton.load("simple", "running_sum", "running_sums")


@pytest.fixture
def own_name(triton):
    """For a region that ends up with Triton itself."""
    yield "accel-io"
    wait_until(lambda: _unregisters(triton, "accel-io"))


def _unregisters(triton, name):
    try:
        triton.call(f"systemsharedmemory/region/{name}/unregister", {})
    except Exception:
        return False
    return True


@BOTH
def test_workers_share_a_name_and_an_id_without_meeting(daemon, start_app, new_key, kind):
    first, second = workers = [start_app(daemon, kind) for _ in range(2)]
    for value, app in enumerate(workers):
        app.make_region("io", new_key(), 256)
        app.step(1, 100 * value, start=True)
    assert first.region_names() == ["io"]
    first.call("unregister_system_shared_memory")
    assert (first.region_names(), second.add_in_region("io", 5, 3)) == ([], [8, 2])
    assert (first.step(1, 1), second.step(1, 1)) == (1, 101)


def test_a_killed_program_leaves_no_registration_and_no_sequence(daemon, start_app, new_key):
    app = start_app(daemon, "http")
    app.make_region("io", new_key(), 256)
    app.step("mine", 5, start=True, model="running_sum")
    assert daemon.registrations()
    app.kill()
    daemon.wait_until_empty()
    # The model has one slot, and would keep it for an hour.
    assert start_app(daemon, "http").step("next", 1, True, True, "running_sum") == 1


def test_a_region_outlives_a_restart_of_triton(make_triton, make_daemon, start_app, new_key):
    daemon = make_daemon(make_triton(["simple"]), http=True)
    app = start_app(daemon, "http")
    app.make_region("io", new_key(), 256)
    daemon.triton.restart()
    wait_until(daemon.registrations, "the region to be registered again")
    daemon.wait_for_upstream()
    assert app.add_in_region("io", 5, 3) == [8, 2]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR2])
def test_regions_and_sequences_stay_with_the_next_daemon(daemon, start_app, new_key, number):
    app = start_app(daemon, "http")
    app.make_region("io", new_key(), 256)
    app.step(1, 40, start=True)
    daemon.restart(number)
    wait_until(lambda: not daemon.status()["sessions"][0]["awaiting_resume"], "it to resume")
    wait_until(app.has_the_daemon, "it to learn that it has resumed")
    assert (app.add_in_region("io", 5, 3), app.step(1, 2, end=True)) == ([8, 2], 42)
    assert requests_of(daemon) == 2


@BOTH
def test_regions_move_to_triton_when_the_daemon_is_gone(
    triton, daemon, start_app, new_key, own_name, kind, capfd
):
    app = start_app(daemon, kind)
    app.make_region(own_name, new_key(), 256)
    daemon.stop()
    assert app.add_in_region(own_name, 5, 3) == [8, 2]
    assert triton.registrations(own_name) == [own_name]
    assert "regions and sequences go directly from now on" in capfd.readouterr().err


@BOTH
def test_a_region_that_cannot_move_is_not_mistaken_for_anothers(
    daemon, start_app, new_key, own_name, kind
):
    first, second = workers = [start_app(daemon, kind) for _ in range(2)]
    for app in workers:
        app.make_region(own_name, new_key(), 256)
    daemon.stop()
    assert first.add_in_region(own_name, 5, 3) == [8, 2]
    for on_stream in {False, kind != "http"}:
        assert "Unable to find" in str(second.attempt_in(own_name, own_name, on_stream=on_stream))
    wait_until(lambda: first.attempt("unregister_system_shared_memory", own_name) is None)
    assert second.add_in_region(own_name, 9, 3) == [12, 6]


def test_a_parent_uses_the_region_that_its_child_has_moved(daemon, start_app, new_key, own_name):
    app = start_app(daemon, "http")
    app.make_region(own_name, new_key(), 256)
    daemon.stop()
    assert app.add_in_a_child(own_name) == 7
    assert app.add_in_region(own_name, 5, 3) == [8, 2]


@BOTH
def test_a_request_may_also_name_a_region_that_another_program_gave_triton(
    triton, daemon, start_app, new_key, own_name, kind
):
    file = Path(f"/dev/shm{(key := new_key())}")
    file.write_bytes(bytes([1] * 256))
    app = start_app(daemon, kind)
    app.make_region(own_name, new_key(), 256)
    triton.call("systemsharedmemory/region/accel-out/register", {"key": key, "byte_size": 256})
    try:
        app.attempt_in(own_name, "accel-out")
        assert file.read_bytes() == bytes([1] * 128) + bytes(128)
    finally:
        wait_until(lambda: _unregisters(triton, "accel-out"))


def test_a_compressed_inline_request_leaves_regions_with_the_daemon(
    triton, daemon, start_app, new_key, own_name
):
    triton.load("identity_uint8")
    app = start_app(daemon, "http")
    app.make_region(own_name, new_key(), 256)
    for algorithm in ("gzip", "deflate"):
        assert app.echoes(1000, request_compression_algorithm=algorithm)
    assert (app.add_in_region(own_name, 5, 3), requests_of(daemon)) == ([8, 2], 1)


def test_a_region_that_the_daemon_refuses_goes_to_triton(
    triton, make_daemon, start_app, new_key, own_name
):
    daemon = make_daemon(config={"limits": {"per_session": {"memory": "1MiB"}}})
    app = start_app(daemon, "http")
    app.make_region(own_name, new_key(), 2 << 20)
    assert triton.registrations(own_name) == [own_name]
    assert own_name in app.region_names()


def test_what_was_made_before_the_daemon_came_stays_with_triton(
    triton, make_daemon, start_app, new_key, own_name
):
    triton.load("identity_uint8")
    daemon = make_daemon(start=False)
    app = start_app(daemon, "http")
    app.make_region(own_name, new_key(), 256)
    app.step(31, 40, start=True)
    daemon.start()
    wait_until(lambda: app.echoes() and requests_of(daemon), "the program to use the daemon")
    assert (app.add_in_region(own_name, 5, 3), app.step(31, 2, end=True)) == ([8, 2], 42)


def test_a_forked_child_uses_its_parents_region(daemon, start_app, new_key):
    app = start_app(daemon, "http")
    app.make_region("io", new_key(), 256)
    assert app.add_in_a_child("io") == 7
    assert app.add_in_region("io", 5, 3) == [8, 2]
    assert requests_of(daemon) == 2
