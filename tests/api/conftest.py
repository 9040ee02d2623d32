import contextlib
import os
import subprocess
import sys

import pytest

pytest.register_assert_rewrite("api.client", "api.grpc_wire", "api.lane_wire", "api.tensors")
pytest.register_assert_rewrite("api.sequences")

from api.client import Client  # noqa: E402
from api.grpc_wire import GrpcWire  # noqa: E402
from api.lane_wire import LaneWire  # noqa: E402

WIRES = {"grpc": GrpcWire, "lane": LaneWire}


@pytest.fixture(params=["grpc-http", "lane-http"])
def route(request):
    return request.param


@pytest.fixture
def framing(route):
    return route.split("-")[0]


@pytest.fixture
def http(route):
    return route.endswith("-http")


@pytest.fixture(autouse=True)
def models(request, triton):
    """Loads `echo`, and the models that the test's module lists in MODELS."""
    triton.load("echo", *getattr(request.module, "MODELS", ()))


@pytest.fixture
def daemon_config():
    return None


@pytest.fixture
def daemon(make_daemon, http, daemon_config):
    return make_daemon(http=http, config=daemon_config)


@pytest.fixture
def connect(framing, make_daemon):
    """Connects a client to a daemon. Depends on `make_daemon` so that clients are closed first."""
    with contextlib.ExitStack() as stack:

        def connect(daemon, name="", *, framing=framing, session=True):
            client = Client(WIRES[framing](daemon.socket))
            stack.callback(client.close)
            connect.clients.append(client)
            return client.open_session(name) if session else client

        connect.clients = []
        yield connect


@pytest.fixture
def client(connect, daemon, http):
    """A client with a session. Afterwards, checks that all requests took the test's route."""
    yield connect(daemon, "client")
    if daemon.running:
        counters = connect(daemon, framing="lane", session=False).status().counters
        if http:
            assert counters.grpc_requests <= sum(c.requests_bound_to_grpc for c in connect.clients)
        else:
            assert counters.http_requests == 0


@pytest.fixture
def other(connect, daemon):
    """A second session, on a connection of its own."""
    return connect(daemon, "other")


@pytest.fixture
def mortal(daemon, framing):
    """Starts a client process, and returns it once it is in the state asked for."""
    with contextlib.ExitStack() as stack:

        def start(*state):
            process = subprocess.Popen(
                [sys.executable, "-m", "api.mortal", daemon.socket, framing, *state],
                env={**os.environ, "PYTHONPATH": ":".join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout.readline() == b"ready\n"
            return process

        yield start


@pytest.fixture
def gate(triton):
    with triton.gate() as gate:
        yield gate
