"""The daemon finds Triton's usual HTTP port. Each test has a network namespace of its own."""

import contextlib
import ctypes
import fcntl
import os
import select
import socket
import struct
from pathlib import Path

import pytest

from api.namespaces import unshared
from api.users import ALICE
from support import DEADLINE, wait_until
from support.daemon import PATIENTLY

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
SECRET = "open-sesame"
WITH_SECRET = {"headers": {"x-key": SECRET}}
NOT_USED = "the HTTP port localhost:8000 is not used: "


@pytest.fixture(autouse=True)
def models():
    """Replaces the fixture that starts the shared Triton."""


@pytest.fixture
def own_network():
    """Moves this thread, and so all that it starts or connects to, to a new network namespace."""
    unshared("--net")
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outer:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield
        finally:
            assert libc.setns(outer.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def start_triton(own_network, make_triton):
    return lambda ports=(8001, 8000), args=(): make_triton(["echo"], ports=ports, args=args)


@pytest.fixture
def front(start_triton, make_daemon):
    """Starts a daemon with no flag for Triton's ports."""

    def start(triton, **upstream):
        daemon = make_daemon(triton, config={"upstream": upstream}, start=False)
        flag = daemon.arguments.index("--upstream")
        del daemon.arguments[flag : flag + 2]
        return daemon.start()

    return start


@contextlib.contextmanager
def listening_on_8000(uid):
    with socket.create_server(("127.0.0.1", 8000)) as server:
        os.fchown(server.fileno(), uid, -1)
        server.settimeout(DEADLINE)
        yield server


def listening_socket(pid, port):
    """The path in /proc of a process's descriptor."""
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()]
    (inode,) = {row[9] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}
    links = Path(f"/proc/{pid}/fd").iterdir()
    return next(link for link in links if os.path.realpath(link).endswith(f"socket:[{inode}]"))


def all_received(server):
    received = b""
    while select.select([server], [], [], 0)[0]:
        with server.accept()[0] as connection:
            connection.settimeout(DEADLINE)
            received += connection.recv(4096)
    return received


def wait_for_http(client):
    wait_until(lambda: client.status().upstream.http_in_use, "the HTTP route")


def assert_works_over_grpc(client):
    before = client.status().counters.grpc_requests
    client.assert_works()
    status = client.status()
    assert status.counters.grpc_requests == before + 1
    assert not status.upstream.http_in_use
    assert (status.upstream.http_address, status.upstream.http_problem) == ("", "")


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_the_usual_port_is_used_with_no_flag_and_again_after_a_restart(
    start_triton, front, connect, host
):
    triton = start_triton(args=[f"--grpc-address={host}", f"--http-address={host}"])
    daemon = front(triton)
    client = connect(daemon)
    wait_for_http(client)
    client.assert_works()
    status = client.status()
    assert (status.upstream.http_address, status.counters.http_requests) == ("localhost:8000", 1)

    triton.kill()
    wait_until(lambda: not client.status().upstream.http_in_use, "the daemon to miss Triton")
    triton.start()
    wait_for_http(client)


def test_another_users_port_gets_not_even_a_connection(start_triton, front, connect):
    with listening_on_8000(ALICE) as stranger:
        daemon = front(start_triton((8001, 0)), **WITH_SECRET)
        wait_until(lambda: f"{NOT_USED}Triton's user, uid 0, does not listen" in daemon.log())
        assert_works_over_grpc(connect(daemon))
        assert daemon.run("status", PATIENTLY).returncode == 0
        assert not select.select([stranger], [], [], 0)[0]


def test_a_port_that_passes_to_another_user_gets_no_more_requests(start_triton, front, connect):
    triton = start_triton()
    daemon = front(triton, **WITH_SECRET)
    client = connect(daemon)
    wait_for_http(client)
    # Triton listens on with another owner, so that only the kernel can tell the daemon.
    os.chown(listening_socket(triton.pid, 8000), ALICE, -1)

    def has_left_the_port():
        client.assert_works()
        return not client.status().upstream.http_in_use

    wait_until(has_left_the_port, "the daemon to need a new connection")
    assert_works_over_grpc(client)


def test_another_program_of_the_same_user_is_asked_for_the_canary_and_left_alone(
    start_triton, front, connect
):
    with listening_on_8000(os.geteuid()) as other:
        daemon = front(start_triton((8001, 0)))

        def is_turned_down():
            if select.select([other], [], [], 0)[0]:
                with other.accept()[0] as connection, contextlib.suppress(ConnectionError):
                    connection.settimeout(DEADLINE)
                    assert connection.recv(4096).startswith(b"GET /v2/systemsharedmemory/region/")
                    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n[]")
            return f"{NOT_USED}it is not the same server" in daemon.log()

        wait_until(is_turned_down, "the daemon to turn the port down")
        assert_works_over_grpc(connect(daemon))
        assert b"POST" not in all_received(other)


@pytest.mark.parametrize(
    ("grpc_port", "upstream"),
    [(8001, {"discover_http": False}), (9001, {"address": "localhost:9001"})],
    ids=["turned off", "another gRPC port"],
)
def test_the_port_is_not_tried(start_triton, front, connect, grpc_port, upstream):
    triton = start_triton((grpc_port, 0))
    with listening_on_8000(os.geteuid()) as other:
        daemon = front(triton, **upstream)
        assert_works_over_grpc(connect(daemon))
        daemon.stop()
        assert not select.select([other], [], [], 0)[0]


def test_requests_that_the_http_port_would_treat_otherwise_go_over_grpc(
    start_triton, front, connect
):
    restricted = [f"--http-restricted-api=inference:x-key={SECRET}"]
    client = connect(front(start_triton(args=restricted)))
    wait_for_http(client)
    traceparent = f"00-{'1' * 32}-{'2' * 16}-01"
    client.infer("echo", {"INPUT0": [1]}, traceparent=traceparent)
    status = client.status()
    assert (status.counters.http_requests, status.upstream.http_in_use) == (0, True)

    client.assert_works()
    assert_works_over_grpc(client)
