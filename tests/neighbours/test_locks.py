"""No other user can keep a daemon from starting, yet no daemon sweeps another's files."""

import contextlib
import fcntl
import os
import signal
import uuid
from pathlib import Path

import pytest

from api.namespaces import SHM_OF, with_own_mounts
from api.users import ALICE, BOB, DAEMON_USER, needs_root
from support import wait_until
from support.paths import SHM

pytestmark = needs_root


@pytest.fixture
def route():
    return "lane-http"


@pytest.fixture
def instance():
    name = f"lock-{uuid.uuid4().hex[:8]}"
    yield name
    for path in SHM.glob(f"tensorlease.{name}.*"):
        path.rmdir() if path.is_dir() else path.unlink()


@pytest.fixture
def lock_path(instance):
    return SHM / f"tensorlease.{instance}.lock"


@pytest.fixture
def start(instance, make_daemon):
    """Daemons of one instance. Ask for it before `connect`, so that they stop before it ends."""
    daemons = []

    def start(**options):
        daemons.append(make_daemon(http=True, config={"instance": instance}, **options))
        return daemons[-1]

    yield start
    # Others' files have the prefix too, so the usual check for leftovers would count them.
    for daemon in daemons:
        daemon.region_prefix = ""


@pytest.fixture
def hold():
    """Locks a file until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda path: fcntl.flock(stack.enter_context(path.open()), fcntl.LOCK_EX)


def assert_refused(daemon):
    daemon.launch()
    assert daemon.wait() == 1
    assert "another daemon already holds" in daemon.log()


@pytest.mark.parametrize("uid", [None, DAEMON_USER], ids=["root", "user"])
@pytest.mark.parametrize("kind", ["file", "locked file", "folder", "link", "pipe"])
def test_whatever_another_user_puts_in_the_locks_place(start, connect, lock_path, hold, kind, uid):
    make = {"folder": Path.mkdir, "link": lambda path: path.symlink_to("x"), "pipe": os.mkfifo}
    for path in lock_path, Path(f"{lock_path}.{0:016x}"):
        make.get(kind, Path.touch)(path)
        os.lchown(path, BOB, BOB)
        if kind == "locked file":
            hold(path)

    daemon = start(uid=uid)
    lease = (client := connect(daemon)).lease()
    assert_refused(start(uid=uid, start=False))
    client.assert_works(lease)
    assert lease.path.exists()

    daemon.restart()
    connect(daemon, session=False).resume(client).assert_works(lease)
    daemon.end(signal.SIGTERM)
    assert {path.lstat().st_uid for path in daemon._all_files()} <= {BOB}
    assert not daemon._all_registrations()


def test_a_lease_that_its_client_links_there_and_locks(start, make_daemon, login, lock_path, hold):
    alice = login(make_daemon(uid=DAEMON_USER), ALICE)
    lock_path.hardlink_to(alice.lease().path)
    hold(lock_path)
    assert start(uid=DAEMON_USER).run("health", "--ready").returncode == 0


def test_the_sockets_lock_in_a_folder_that_is_open_to_all(start, hold):
    daemon = start(uid=DAEMON_USER, start=False)
    daemon.directory.chmod(0o1777)
    (lock := Path(f"{daemon.socket}.lock")).touch()
    os.chown(lock, BOB, BOB)
    hold(lock)
    assert daemon.start().run("health", "--ready").returncode == 0


def test_a_dev_shm_that_another_user_has_filled(make_daemon):
    full = with_own_mounts(SHM_OF.format("1m"), "fallocate -l 1m /dev/shm/filler")
    daemon = make_daemon(wrapper=full)
    assert "/dev/shm has 0 B free" in daemon.run("health", "--ready").stdout
    os.unlink(f"/proc/{daemon.pid}/root/dev/shm/filler")
    wait_until(lambda: "0 B free" not in daemon.run("health", "--ready").stdout)


def test_the_lock_is_the_one_that_the_first_release_takes(start, lock_path, hold):
    daemon = start()
    with lock_path.open() as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    daemon.stop()

    lock_path.touch(mode=0o600)
    hold(lock_path)
    (theirs := lock_path.with_suffix(f".{0:016x}.1")).touch()
    assert_refused(daemon)
    assert theirs.exists()


@pytest.mark.parametrize("uids", [(DAEMON_USER, None), (None, DAEMON_USER), (DAEMON_USER, BOB)])
def test_daemons_of_two_users_with_one_instance_leave_each_other_alone(start, connect, uids):
    first = start(uid=uids[0])
    lease = (client := connect(first)).lease()
    names = set(first._all_registrations())

    second = start(uid=uids[1])
    connect(second).assert_works()
    second.kill()
    second.state_path.unlink()
    second.start()
    wait_until(lambda: len(second._all_registrations()) == 3, "the second to sweep its own")
    second.end(signal.SIGTERM)

    assert set(first._all_registrations()) == names
    assert first.files() == [lease.path]
    client.assert_works(lease)
