"""Clients in containers are tracked rightly, whether or not the kernel has SO_PEERPIDFD."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from api.namespaces import with_own_pids
from api.routes import lane_only
from neighbours import no_peer_pidfd
from support import wait_until

pytestmark = lane_only


def kernel_has_peer_pidfd():
    near, far = socket.socketpair()
    with near, far:
        try:
            os.close(near.getsockopt(socket.SOL_SOCKET, no_peer_pidfd.SO_PEERPIDFD))
        except OSError:
            return False
    return True


class Container:
    """A client that is process 2 of its namespace, and whose child holds its connection too."""

    # /proc is still the test's, so it gives the client's number outside. Process 1 outlives it.
    INIT = """sh -c 'read pid rest </proc/self/stat; echo $pid; exec "$@"' sh "$@"; exec cat"""

    def __init__(self, stack, daemon, framing):
        mortal = [sys.executable, "-m", "api.mortal", daemon.socket, framing, "with a child"]
        self._process = subprocess.Popen(
            [*with_own_pids(), "sh", "-c", self.INIT, "sh", *mortal],
            env={**os.environ, "PYTHONPATH": ":".join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(self._process)
        stack.callback(self.stop)
        self.pid = int(self._process.stdout.readline())
        assert self._process.stdout.readline() == b"ready\n"

    def kill_client(self):
        os.kill(self.pid, signal.SIGKILL)
        wait_until(lambda: not Path(f"/proc/{self.pid}").exists(), "the client to die")

    def stop(self):
        self._process.kill()


@pytest.fixture
def contained(make_daemon):
    with contextlib.ExitStack() as stack:
        yield lambda daemon, framing: Container(stack, daemon, framing)


@pytest.mark.parametrize("peer_pidfd", [True, False], ids=["pidfd", "no pidfd"])
@pytest.mark.parametrize("visible", [True, False], ids=["on the host", "in a sibling container"])
def test_each_session_ends_with_its_own_client(
    make_daemon, connect, contained, visible, peer_pidfd
):
    if peer_pidfd and not kernel_has_peer_pidfd():
        pytest.skip("needs Linux 6.5")
    wrapper = [] if visible else with_own_pids("--mount-proc")
    wrapper += [] if peer_pidfd else [sys.executable, no_peer_pidfd.__file__]
    daemon = make_daemon(wrapper=wrapper)
    # unshare does not pass signals on.
    daemon.send_signal = lambda number: os.killpg(daemon.pid, number)
    observer = connect(daemon, session=False)
    containers = [contained(daemon, framing) for framing in ("lane", "grpc")]

    def sessions():
        return [(it.id, it.pid, it.leases, it.ended) for it in observer.status().sessions]

    remaining = sessions()
    assert [it[1:] for it in remaining] == [(it.pid * visible, 1, False) for it in containers]
    for container in containers:
        container.kill_client()
        if not visible and not peer_pidfd:
            # Nothing tells of this death, so the connection stands for the client.
            assert sessions() == remaining
            container.stop()
        del remaining[0]
        wait_until(lambda: sessions() == remaining, "that session alone to go")
    daemon.wait_until_empty()
