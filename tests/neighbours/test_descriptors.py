"""A daemon that has no descriptors left refuses, serves those it has, and recovers."""

import contextlib
import socket

import pytest

from api.client import refused
from api.wire import Refusal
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


def test_leases_that_take_every_descriptor_stop_no_one_who_has_a_lease(
    client, other, connect, daemon
):
    lease = other.lease()
    other.assert_works(lease)
    hoard = []
    with pytest.raises(Refusal, match="LIMIT_EXCEEDED.*descriptors"):
        while len(hoard) < MOST:
            hoard += client.call("Lease", byte_size=1).leases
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
