import contextlib
import functools
import os
import sys

import pytest

pytest.register_assert_rewrite("dropin.app", "dropin.transcript")

from api.conftest import gate, models  # noqa: E402, F401
from api.users import CLIENTS  # noqa: E402
from contract.fake_triton import FakeTriton  # noqa: E402
from cuda.harness.remote import Remote  # noqa: E402
from dropin.app import App  # noqa: E402
from dropin.memory import Files  # noqa: E402
from dropin.watching import forget_regions, wait_for_triton  # noqa: E402


@pytest.fixture
def files():
    made = Files()
    yield made
    made.clear()


@pytest.fixture
def daemon_config():
    return None


@pytest.fixture
def daemon(make_daemon, files, daemon_config):
    """It depends on `files` so that it stops while they are still there."""
    return make_daemon(http=True, config=daemon_config)


@pytest.fixture
def open_app(files, make_daemon):
    """Gives an App in this process. Depends on `make_daemon` so that it is closed first."""
    with contextlib.ExitStack() as stack:
        yield lambda daemon: stack.enter_context(contextlib.closing(App(daemon.target, files)))


@pytest.fixture
def app(open_app, daemon):
    return open_app(daemon)


@pytest.fixture
def spawn(make_daemon):
    """Gives an App in a process of its own, which is killed after the test."""
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:

        def spawn(daemon, **options):
            if "uid" in options:
                os.chown(daemon.socket, -1, CLIENTS)
            process = Remote(env, App, daemon.target, **options)
            stack.callback(process.kill)
            return process

        yield spawn


@pytest.fixture
def refusing_triton(triton):
    """The fake of 2.68 without the flag that allows shared memory."""
    with contextlib.closing(FakeTriton(triton.grpc_address, "2.68.0")) as fake:
        yield fake


@pytest.fixture
def routes():
    """The daemons that a `compared` program goes through: by how each reaches Triton."""
    return ["grpc", "http"]


@pytest.fixture
def apps(request, routes, triton, files, make_daemon):
    """For `compared`. Only one daemon runs at a time, and none while Triton is called directly."""

    def start_daemon(route):
        if route != "copying":
            return make_daemon(http=route == "http")
        address = request.getfixturevalue("refusing_triton").grpc_address
        return wait_for_triton(make_daemon(address, config={"upstream": {"copy_fallback": True}}))

    @contextlib.contextmanager
    def open_app(route):
        daemon = None if route == "direct" else start_daemon(route)
        app = App(daemon.target if daemon else triton.grpc_address, files)
        try:
            yield app
        finally:
            triton.reset()
            app.close()
            if daemon:
                daemon.stop()
            else:
                forget_regions(triton)
            files.clear()

    return {route: functools.partial(open_app, route) for route in ["direct", *routes]}
