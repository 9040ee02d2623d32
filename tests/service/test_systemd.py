"""What a service manager or a container runtime needs of the daemon."""

import contextlib
import os
import re
import signal
import socket
import stat

import pytest

from api.client import MIB, SECOND_US
from api.users import CLIENTS, DAEMON_USER, needs_root
from service.reloading import reload, rewrite
from service.supervisor import Notifications, activate, listen
from support.paths import SHM
from support.process import reserve_port

MODELS = ["slow"]


@pytest.fixture
def systemd(tmp_path_factory):
    with contextlib.closing(Notifications(tmp_path_factory.mktemp("sd") / "notify")) as receiver:
        yield receiver


@pytest.fixture
def supervise(systemd, make_daemon):
    """Starts a daemon, and returns as soon as it says that it is ready."""

    def supervise(*args, env=None, **options):
        daemon = make_daemon(*args, env=systemd.env | (env or {}), start=False, **options)
        daemon.launch()
        systemd.expect("READY=1")
        return daemon

    return supervise


@pytest.fixture
def activated(make_daemon):
    """A daemon that is not started, and its two sockets."""
    daemon = make_daemon(start=False)
    with listen(daemon.lane) as lane, listen(daemon.socket) as main:
        yield daemon, [main, lane]
    if daemon.running:
        daemon.end(signal.SIGTERM)


def test_ready_means_that_both_sockets_answer_even_without_triton(supervise, systemd, connect):
    with reserve_port() as port:
        address = f"127.0.0.1:{port.getsockname()[1]}"
        daemon = supervise(address)
        for framing in "grpc", "lane":
            assert connect(daemon, framing=framing, session=False).status().pid == daemon.pid
        assert address in systemd.expect_status("is unavailable")


def test_the_status_line_follows_the_daemon(supervise, systemd, connect, triton):
    daemon = supervise(config={"limits": {"total": {"memory": "8MiB"}}})
    connect(daemon).lease(MIB)
    ready = f"Triton at {triton.grpc_address} is ready"
    assert systemd.expect_status(f"{ready}; 1 session, 1 lease, 1 MiB of 8 MiB")


@pytest.mark.parametrize(("text", "warned"), [("log_level: debug", False), ("log_level: x", True)])
def test_a_reload_ends_in_ready_whether_or_not_it_works(supervise, systemd, text, warned):
    daemon = supervise(config={})
    rewrite(daemon, text)
    daemon.send_signal(signal.SIGHUP)
    systemd.expect("RELOADING=1")
    assert int(systemd.expect("MONOTONIC_USEC=")) > 0
    systemd.expect("READY=1")
    assert ("1 warning" in systemd.expect_status("lease")) == warned


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_draining_asks_for_time_and_feeds_the_watchdog(supervise, systemd, connect, gate, number):
    daemon = supervise(env={"WATCHDOG_USEC": "200000"}, config={"shutdown_timeout": "5m"})
    systemd.expect_status("is ready")
    daemon.region_prefix = connect(daemon, session=False).status().region_prefix
    client = connect(daemon)
    call = client.hold(gate, "slow", {"INPUT0": [1] * 4})
    daemon.send_signal(number)
    systemd.expect("STOPPING=1")
    assert int(systemd.expect("EXTEND_TIMEOUT_USEC=")) > 300 * SECOND_US
    daemon.send_signal(signal.SIGHUP)
    since = len(systemd.seen)
    for _ in range(5):
        systemd.expect("WATCHDOG=1")
    assert set(systemd.seen[since:]) == {"WATCHDOG=1"}

    gate.open()
    assert list(client.finish(call)["OUTPUT0"]) == [1] * 4
    assert daemon.wait() == 0


def test_a_watchdog_that_is_meant_for_another_process_is_not_fed(supervise, systemd):
    supervise(env={"WATCHDOG_USEC": "1000", "WATCHDOG_PID": str(os.getpid())})
    assert "WATCHDOG=1" not in systemd.all_so_far()


def test_a_daemon_that_cannot_listen_never_says_that_it_is_ready(make_daemon, systemd):
    daemon = make_daemon(env=systemd.env, start=False)
    with listen(daemon.socket):
        daemon.launch()
        assert daemon.wait() == 1
    assert "READY=1" not in systemd.all_so_far()


@pytest.mark.parametrize("order", [1, -1])
def test_activated_sockets_outlive_the_daemon_and_keep_its_callers(activated, connect, order):
    daemon, sockets = activated
    early = connect(daemon, session=False)
    status = early.start("GetStatus")
    activate(daemon, sockets[::order])
    daemon.region_prefix = status.result().region_prefix
    daemon.wait_for_upstream()
    lease = early.open_session().lease()
    daemon.hand_over()

    waiting = connect(daemon, session=False)
    status = waiting.start("GetStatus")
    activate(daemon, sockets[::order])
    assert status.result().pid == daemon.pid
    daemon.wait_for_upstream()
    waiting.resume(early).assert_works(lease)
    daemon.end(signal.SIGTERM)
    assert sorted(os.listdir(daemon.directory)) == [
        "log",
        "tensorlease.sock",
        "tensorlease.sock.lane",
    ]
    assert not daemon.files()


@pytest.mark.parametrize("instance", [[], ["--instance", "{}"]], ids=["another", "the same"])
def test_a_start_by_hand_leaves_the_units_leases_alone(activated, connect, instance):
    daemon, sockets = activated
    by_hand = [*daemon.arguments, *(word.format(daemon.directory.name) for word in instance)]
    daemon.arguments += ["--instance", daemon.directory.name]
    activate(daemon, sockets)
    daemon.region_prefix = daemon.status()["region_prefix"]
    daemon.wait_for_upstream()
    client = connect(daemon)
    lease = client.lease()
    daemon.hand_over()

    refusal = daemon.run(*by_hand)
    assert (refusal.returncode, "another program is listening" in refusal.stderr) == (1, True)
    activate(daemon, sockets)
    daemon.wait_for_upstream()
    connect(daemon, session=False).resume(client).assert_works(lease)
    daemon.end(signal.SIGTERM)


def test_one_leftover_is_logged_in_the_singular(make_daemon):
    daemon = make_daemon()
    daemon.stop()
    (SHM / f"{daemon.region_prefix}leftover").touch()
    assert "removed 1 file that" in daemon.start().log()


def test_the_socket_that_is_not_activated_is_bound(make_daemon, connect, tmp_path):
    daemon = make_daemon(start=False)
    (tmp_path / "link").symlink_to(daemon.directory)
    with listen(tmp_path / "link/tensorlease.sock") as main:
        activate(daemon, [main])
        assert connect(daemon, framing="grpc", session=False).status().pid == daemon.pid
        assert connect(daemon, framing="lane", session=False).status().pid == daemon.pid
        daemon.end(signal.SIGTERM)
    assert (os.path.exists(daemon.socket), os.path.exists(daemon.lane)) == (True, False)


def test_a_socket_that_is_not_the_daemons_is_an_error(make_daemon):
    daemon = make_daemon(start=False)
    with listen(daemon.directory / "other.sock") as other, socket.socket(socket.AF_UNIX) as mute:
        for passed, cause in (other, "other.sock"), (mute, "something other than a listening"):
            activate(daemon, [passed])
            assert daemon.wait() == 1
            assert cause in daemon.log().splitlines()[-1]
    assert f"the daemon's sockets are {daemon.socket} and {daemon.lane}" in daemon.log()


@pytest.mark.parametrize("is_journal", [True, False])
def test_lines_have_priorities_only_in_the_journal(make_daemon, is_journal):
    daemon = make_daemon(config={}, start=False)
    stream = os.stat(daemon.log_path if is_journal else daemon.directory)
    daemon.env["JOURNAL_STREAM"] = f"{stream.st_dev}:{stream.st_ino}"
    reload(daemon.start(), "typo: 1")
    info, error = ("<6>", "<3>") if is_journal else (r"\S+ \S+ info: ", r"\S+ \S+ error: ")
    assert re.search(rf"^{info}tensorlease \S+ serves", daemon.log(), re.MULTILINE)
    assert re.search(rf"^{error}the reload failed", daemon.log(), re.MULTILINE)


def test_sigterm_can_hand_over_and_sigint_still_stops(make_daemon, connect):
    daemon = make_daemon(config={"on_sigterm": "hand_over"})
    client = connect(daemon)
    lease = client.lease()
    daemon.restart(signal.SIGTERM)
    connect(daemon, session=False).resume(client).assert_works(lease)
    daemon.end(signal.SIGINT)
    assert (daemon.files(), daemon.registrations(), daemon.state_path.exists()) == ([], [], False)


@needs_root
def test_the_sockets_get_their_group(make_daemon):
    daemon = make_daemon(config={"socket_group": CLIENTS})
    for path in daemon.socket, daemon.lane:
        assert (os.stat(path).st_gid, stat.S_IMODE(os.stat(path).st_mode)) == (CLIENTS, 0o660)


@needs_root
def test_a_group_that_the_daemon_is_not_in_is_an_error(make_daemon):
    daemon = make_daemon(config={"socket_group": CLIENTS}, uid=DAEMON_USER, start=False)
    daemon.launch()
    assert daemon.wait() == 1
    assert "must be a member of socket_group" in daemon.log()
    assert not list(daemon.directory.glob("*.sock*"))
