"""A daemon that has no descriptors left refuses, serves those it has, and recovers."""

import contextlib
import signal
import socket
import time

import pytest

from api.client import refused
from api.routes import lane_only
from support import wait_until

MOST = 128


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(http=True, wrapper=["prlimit", f"--nofile={MOST}"])


def assert_answers(daemon):
    assert daemon.run("health", "--live").stdout == "live\n"
    assert daemon.run("health", "--ready").stdout == "ready\n"
    assert daemon.status()["pid"] == daemon.pid


def assert_newcomers_are_told(connect, daemon):
    """A few may get the descriptors of idle connections to Triton, which the daemon closes."""
    with refused("LIMIT_EXCEEDED", "no file descriptors left"):
        for _ in range(5):
            connect(daemon)


def hoard_leases(client):
    with refused("LIMIT_EXCEEDED", "no file descriptors left"):
        while True:
            client.call("Lease", byte_size=1)


@lane_only
def test_a_hoard_of_leases_keeps_no_one_from_connecting_or_resuming(make_daemon, connect):
    daemon = make_daemon(http=True, wrapper=["prlimit", "--nofile=1024"])
    hoarder, other = connect(daemon), connect(daemon)
    lease = other.lease()
    hoard_leases(hoarder)
    held = len(daemon.files())
    assert held > 700

    assert_answers(daemon)
    assert connect(daemon).infer("echo", {"INPUT0": [7]})["OUTPUT0"].item() == 7
    daemon.restart(signal.SIGUSR2)
    assert len(connect(daemon, session=False).resume(hoarder).opened.lease_ids) == held - 1
    connect(daemon, session=False).resume(other).assert_works(lease)


@lane_only
def test_leases_that_take_every_descriptor_stop_no_one_who_has_a_lease(
    client, other, connect, daemon
):
    lease = other.lease()
    other.assert_works(lease)
    hoard = []

    def take_all_that_is_left():
        with refused("LIMIT_EXCEEDED", "descriptors"):
            while len(hoard) < MOST:
                hoard.extend(client.call("Lease", byte_size=1).leases)

    # Meanwhile the daemon closes its idle connections to Triton, and must be able to open others.
    while other.session_status().idle_ms < 2000:
        take_all_that_is_left()
        time.sleep(0.01)
    take_all_that_is_left()
    other.assert_works(lease)

    for info in hoard:
        client.call("Release", lease_id=info.id)
    wait_until(lambda: len(other.status().leases) == 1)
    connect(daemon).assert_works()


def test_sessions_that_take_every_descriptor_are_told_so_and_can_be_revoked(
    client, connect, daemon
):
    lease = client.lease()
    sessions = []
    with refused("LIMIT_EXCEEDED", "cannot open a session", "no file descriptors left"):
        while True:
            sessions.append(client.start("OpenSession"))
            last = next(sessions[-1]).opened.session_id
    assert_newcomers_are_told(connect, daemon)
    assert_answers(daemon)
    assert daemon.run("revoke", "--session", str(last)).returncode == 0
    client.assert_works(lease)


def test_idle_connections_on_both_sockets_keep_no_one_from_asking(client, connect, daemon):
    lease = client.lease()
    client.assert_works(lease)
    with contextlib.ExitStack() as idlers:
        for path in [daemon.lane, daemon.socket] * MOST:
            idlers.enter_context(socket.socket(socket.AF_UNIX)).connect(path)
        assert_answers(daemon)
        assert_newcomers_are_told(connect, daemon)
        hoard_leases(client)
        client.assert_works(lease)

    wait_until(lambda: len(daemon.descriptors()) < MOST // 2)
    connect(daemon).assert_works()


@lane_only
def test_the_newest_of_too_many_idle_connections_is_closed_too(client, daemon):
    with contextlib.ExitStack() as idlers:
        for _ in range(2 * MOST):
            newest = idlers.enter_context(socket.socket(socket.AF_UNIX))
            newest.connect(daemon.lane)
        newest.settimeout(120)
        assert newest.recv(1) == b""
        assert client.status().pid == daemon.pid


@lane_only
def test_requests_in_flight_leave_descriptors_for_health(make_daemon, connect, triton, gate):
    triton.load("slow")
    config = {"models": {"slow": {"max_in_flight": MOST}}}
    daemon = make_daemon(http=True, wrapper=["prlimit", f"--nofile={MOST}"], config=config)
    client = connect(daemon)
    hoard_leases(client)
    calls = [
        client.submit("slow", {"INPUT0": [value] * 4}, parameters=gate.parameters)
        for value in range(MOST // 2)
    ]
    assert_answers(daemon)
    gate.open()
    assert [client.finish(call)["OUTPUT0"][0] for call in calls] == list(range(MOST // 2))


@lane_only
def test_a_triton_that_restarts_is_found_with_no_descriptor_left(make_triton, make_daemon, connect):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=True, wrapper=["prlimit", f"--nofile={MOST}"])
    client = connect(daemon)
    lease = client.lease()
    triton.kill()
    wait_until(lambda: not client.status().upstream.ready)
    hoard_leases(client)
    with contextlib.ExitStack() as idlers:
        for path in [daemon.lane, daemon.socket] * MOST:
            idlers.enter_context(socket.socket(socket.AF_UNIX)).connect(path)
        triton.start()
        daemon.wait_for_upstream()
        client.assert_works(lease)
