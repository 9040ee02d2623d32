"""The calling process is the session: its names are its own, and all that it holds goes with it."""

import concurrent.futures
import os
import sys

import pytest

from api.namespaces import with_own_pids
from dropin.app import fails
from dropin.memory import MIB, PAGE, shared
from dropin.watching import is_mapped_by, leases, registrations_of, session_of
from neighbours import no_peer_pidfd
from support import wait_until

MODELS = ["slow"]
UNLINKING = pytest.mark.parametrize("daemon_config", [{"triton_api": {"unlink_files": True}}])


def limits(**scopes):
    return pytest.mark.parametrize("daemon_config", [{"limits": scopes}])


def test_eight_workers_use_the_same_names(spawn, daemon, files):
    workers = [spawn(daemon) for _ in range(8)]
    regions = [worker.register("input", files.create()) for worker in workers]

    def work(worker, region):
        for _ in range(10):
            worker.assert_works(region)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(work, workers, regions))
    assert {session["pid"] for session in daemon.status()["sessions"]} == {w.pid for w in workers}

    workers[0].unregister()
    workers[1].unregister("input")
    workers[2].call("unregister_cuda_shared_memory")
    assert workers[0].names() == workers[1].names() == []
    with fails("NOT_FOUND", "'input'"):
        workers[0].assert_works(regions[0])
    for worker, region in zip(workers[2:], regions[2:], strict=True):
        listed = worker.call("get_system_shared_memory_status", as_json=True)["regions"]
        assert [each["key"] for each in listed.values()] == [region.file.key]
        worker.assert_works(region)


def test_names_in_triton_itself_are_out_of_reach(app, daemon, triton):
    region = app.region("mine")
    upstream_names = triton.registrations(daemon.region_prefix)
    assert len(upstream_names) == 2, "the region and the daemon's canary"
    for name in upstream_names:
        with fails("NOT_FOUND", name):
            app.infer("echo", [shared("INPUT0", [1], name)])
        with fails("NOT_FOUND", name):
            app.client.get_system_shared_memory_status(name)
        app.unregister(name)
    assert triton.registrations(daemon.region_prefix) == upstream_names
    app.assert_works(region)


def test_a_process_is_one_session_over_all_its_connections(open_app, daemon):
    first, second = open_app(daemon), open_app(daemon)
    region = first.region("mine")
    second.assert_works(region)
    with fails("ALREADY_EXISTS"):
        second.region("mine")
    assert session_of(daemon)["leases"] == 1

    before = len(daemon.descriptors())
    first.close()
    second.close()
    wait_until(lambda: len(daemon.descriptors()) <= before - 2, "both connections to close")
    open_app(daemon).assert_works(region)


def test_where_the_kernel_cannot_name_the_process_the_connection_is_the_session(
    make_daemon, open_app, triton
):
    in_container = [*with_own_pids("--mount-proc"), sys.executable, no_peer_pidfd.__file__]
    daemon = make_daemon(wrapper=in_container)
    first, second = open_app(daemon), open_app(daemon)
    regions = first.region("mine"), second.region("mine")
    assert [session.get("pid", 0) for session in daemon.status()["sessions"]] == [0, 0]

    first.close()
    wait_until(lambda: not registrations_of(triton, regions[0].file), "its region to go")
    second.assert_works(regions[1])
    daemon.kill()


def test_status_shows_the_process_and_its_regions(app, daemon):
    region = app.region("mine", MIB)
    app.assert_works(region)
    session = session_of(daemon)
    assert session["triton_api"]
    assert session["name"]
    assert (session.get("uid", 0), int(session["held_bytes"])) == (os.getuid(), MIB)
    (lease,) = leases(daemon)
    assert (lease["borrowed"], lease["path"]) == (True, str(region.file.path))
    assert not lease.get("shared_with")
    assert str(os.getpid()) in daemon.run("status").stdout


def test_two_processes_on_one_key_are_flagged_until_one_lets_go(app, spawn, daemon, triton):
    region, other = app.region("mine"), spawn(daemon)
    app.register("mine again", region.file)
    assert not any(lease.get("shared_with") for lease in leases(daemon))

    other.assert_works(other.register("theirs", region.file))
    app.assert_works(region)
    assert {lease["shared_with"] for lease in leases(daemon)} == {1}
    assert f"{region.file.path}, SHARED with 1" in daemon.run("status").stdout
    # Up to 2.68, Triton maps the wrong file for a key that is spelled like one that it has.
    keys = [each["key"] for each in registrations_of(triton, region.file)]
    assert len(keys) == len(set(keys))

    other.kill()
    wait_until(lambda: not session_of(daemon, other.pid), "the other's session to go")
    assert not any(lease.get("shared_with") for lease in leases(daemon))
    app.assert_works(region)


@limits(per_session={"memory": "1MiB", "leases": 2})
def test_regions_count_against_quotas(app):
    with fails("RESOURCE_EXHAUSTED", "1 MiB"):
        app.region("large", MIB + PAGE)
    app.region("one", MIB - 2 * PAGE)
    app.region("two")
    with fails("RESOURCE_EXHAUSTED", "leases"):
        app.region("three")
    assert app.names() == ["one", "two"]
    app.unregister("one")
    app.assert_works(app.region("three", MIB - PAGE))


@limits(total={"memory": "1MiB"})
def test_processes_may_each_have_a_part_of_one_large_file(app, spawn, daemon):
    pool = app.files.create(2 * MIB)
    other = spawn(daemon)
    app.assert_works(app.register("mine", pool, PAGE))
    other.assert_works(other.register("mine", pool, PAGE, offset=PAGE))


@limits(per_session={"requests": 1})
def test_requests_count_against_quotas(app, gate):
    held = app.hold(gate, "slow", inputs={"INPUT0": [1] * 4})
    with fails("RESOURCE_EXHAUSTED", "requests"):
        app.infer("echo", {"INPUT0": [1]})
    gate.open()
    held.result()


@limits(per_user={"sessions": 1})
def test_processes_count_against_quotas(app, spawn, daemon, files):
    first = spawn(daemon)
    first.register("mine", files.create())
    with fails("RESOURCE_EXHAUSTED", "sessions"):
        app.region("mine")
    first.kill()
    daemon.wait_until_empty()
    app.assert_works(app.region("mine"))


def test_a_dead_process_loses_its_registrations_after_the_fence(spawn, daemon, triton, files, gate):
    worker = spawn(daemon)
    idle, busy = (worker.register(name, files.create()) for name in ("idle", "busy"))
    worker.leave_waiting(gate, "slow", **busy.io(7))
    worker.kill()
    wait_until(lambda: not registrations_of(triton, idle.file), "the idle region to go")
    assert [lease["state"] for lease in leases(daemon) if lease.get("pins")] == ["draining"]
    assert registrations_of(triton, busy.file)

    gate.open()
    daemon.wait_until_empty()
    assert not is_mapped_by(triton, busy.file)
    assert busy.holds_output(7)
    assert idle.file.size == PAGE


@UNLINKING
def test_a_dead_processs_files_are_unlinked_if_the_configuration_asks(app, spawn, daemon, files):
    worker = spawn(daemon)
    names = "plain", "unregistered", "replaced", "shared"
    file = {name: worker.register(name, files.create()).file for name in names}
    worker.unregister("unregistered")
    file["replaced"].replace()
    survivor = app.register("mine", file["shared"])

    worker.kill()
    wait_until(lambda: not session_of(daemon, worker.pid), "the session to go")
    assert [name for name in names if not file[name].path.exists()] == ["plain"]
    app.assert_works(survivor)


@UNLINKING
def test_a_live_processs_files_are_never_unlinked(app, daemon):
    region = app.region()
    daemon.stop()
    assert region.file.size == PAGE


def test_a_revoked_process_loses_its_regions_but_not_its_files(app, daemon, triton):
    region = app.region("mine")
    assert daemon.run("revoke", "--session", str(session_of(daemon)["id"])).returncode == 0
    wait_until(lambda: not registrations_of(triton, region.file), "the region to go")
    with fails():
        app.assert_works(region)
    assert region.file.size == PAGE
