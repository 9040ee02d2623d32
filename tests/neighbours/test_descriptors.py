"""A daemon that has no descriptors left refuses, serves those it has, and recovers."""

import contextlib
import socket
import time

import pytest

from api.client import refused
from api.routes import lane_only
from support import DEADLINE, wait_until

MOST = 128


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(http=True, wrapper=["prlimit", f"--nofile={MOST}"])


def is_closed_at_once(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(DEADLINE)
        connection.connect(path)
        return connection.recv(1) == b""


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


def test_connections_beyond_the_last_descriptor_are_closed_at_once(client, connect, daemon):
    lease = client.lease()
    client.assert_works(lease)
    with contextlib.ExitStack() as idlers:
        for _ in range(2 * MOST):
            idlers.enter_context(socket.socket(socket.AF_UNIX)).connect(daemon.lane)
        assert is_closed_at_once(daemon.lane)
        assert is_closed_at_once(daemon.socket)
        with refused("LIMIT_EXCEEDED", "descriptors"):
            client.lease()
        client.assert_works(lease)

    wait_until(lambda: len(daemon.descriptors()) < MOST // 2)
    connect(daemon).assert_works()
