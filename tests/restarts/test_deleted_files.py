"""A logout deletes the daemon's files. What is mapped goes on working, and the rest comes back."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from api.client import refused
from api.routes import both_ports
from dropin.app import App, fails
from dropin.memory import Files
from support import DEADLINE, wait_until
from support.paths import SHM


def delete_files_in_dev_shm(daemon):
    for path in SHM.glob(f"{daemon.region_prefix}*"):
        path.unlink()


@pytest.fixture
def files():
    made = Files()
    yield made
    made.clear()


@both_ports
def test_a_lease_works_for_as_long_as_triton_maps_it(client, daemon):
    lease = client.lease()
    delete_files_in_dev_shm(daemon)
    client.assert_works(lease)
    client.call("Write", lease_id=lease.id, data=b"still here")
    assert client.call("Read", slice=lease.slice(0, 10)).data == lease.memory[:10] == b"still here"
    client.assert_works()
    client.close()
    daemon.wait_until_empty()


def test_a_lease_that_pythons_shared_memory_attached_to_works_on(client):
    lease = client.lease()
    attach = "import sys, multiprocessing.shared_memory as m; m.SharedMemory(sys.argv[1])"
    command = [sys.executable, "-c", attach, lease.path.name]
    subprocess.run(command, capture_output=True, timeout=DEADLINE, check=True)
    wait_until(lambda: not lease.path.exists(), "Python to delete the file")
    client.assert_works(lease)


def test_after_triton_restarts_the_daemon_is_ready_and_says_why_leases_are_lost(
    files, make_triton, make_daemon, connect
):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=True)
    client = connect(daemon)
    deleted = client.lease()
    with closing(App(daemon.target, files)) as app:
        own = app.region("own")
        request = own.io(1)
        delete_files_in_dev_shm(daemon)
        own.file.path.unlink()
        app.infer("echo", **request)
        later = client.lease()
        triton.restart()

        assert list(next(client.events).leases_lost.lease_ids) == [deleted.id]
        daemon.wait_for_upstream()
        assert daemon.run("health", "--ready").stdout == "ready\n"
        with refused("LEASE_LOST", deleted.path, "was deleted"):
            client.infer("echo", **deleted.io(1))
        with fails("NOT_FOUND", "'own'", "was deleted"):
            app.infer("echo", **request)

    before = client.status().counters.http_requests
    client.assert_works(later)
    client.assert_works()
    assert client.status().counters.http_requests == before + 2
    assert "does not see" not in daemon.log() and "may not open" not in daemon.log()


def test_after_the_daemon_restarts_it_says_why_too(files, daemon, client, resume):
    lease = client.lease()
    with closing(App(daemon.target, files)) as app:
        own = app.region("own")
        request = own.io(1)
        delete_files_in_dev_shm(daemon)
        own.file.path.unlink()
        daemon.restart(signal.SIGUSR2)

        with refused("LEASE_LOST", "was deleted"):
            resume(client).infer("echo", **lease.io(1))
        with closing(App(daemon.target, files)) as again, fails("NOT_FOUND", "was deleted"):
            again.infer("echo", **request)
        app.connect().unregister_system_shared_memory("own")
    wait_until(lambda: not daemon.registrations())


@pytest.mark.parametrize("daemon_config", [{"instance": f"deleted{os.getpid()}"}])
def test_the_lock_comes_back(daemon, daemon_config, make_daemon):
    delete_files_in_dev_shm(daemon)
    wait_until((SHM / f"{daemon.region_prefix}lock").exists)
    daemon.status()  # The loop has now finished making the file, and has locked it.
    second = make_daemon(config=daemon_config, start=False)
    assert "another daemon already holds" in second.run(*second.arguments).stderr


def test_the_sockets_folder_comes_back_with_all_that_was_in_it(make_daemon, connect):
    daemon = make_daemon(http=True, start=False)
    folder = daemon.directory / "run"
    folder.mkdir(mode=0o750)
    daemon.move_socket(folder)
    lease = (client := connect(daemon.start())).lease()

    def modes():
        paths = [folder, *(Path(daemon.socket + end) for end in ("", ".lane", ".lock", ".state"))]
        return [stat.filemode(path.stat().st_mode) for path in paths if path.exists()]

    before = modes()
    # In one step, so that the daemon cannot put anything into a folder that is being emptied.
    shutil.rmtree(folder.rename(daemon.directory / "gone"))
    client.assert_works(lease)
    wait_until(lambda: modes() == before and daemon.log().count("made anew") == 2)
    for framing in "grpc", "lane":
        connect(daemon, framing=framing).assert_works()
    assert "another daemon is already running" in daemon.run(*daemon.arguments).stderr

    daemon.restart()
    connect(daemon, session=False).resume(client).assert_works(lease)
