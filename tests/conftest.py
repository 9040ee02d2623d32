"""Fixtures for every end-to-end test: one real Triton for the run, and a daemon for each test."""

import contextlib

import pytest

import support
from support import Daemon, Triton
from support.triton import LARGE_POOL

SERVERS = pytest.StashKey[list]()
SHARED_TRITON = pytest.StashKey[Triton]()
LOG_LINES_SHOWN = 60


def show_log_on_failure(request, server):
    already_logged = len(server.log())
    request.node.stash.setdefault(SERVERS, []).append((server, already_logged))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for server, already_logged in item.stash.get(SERVERS, []):
            if server.log_path.exists():
                lines = server.log()[already_logged:].splitlines()[-LOG_LINES_SHOWN:]
                report.sections.append((f"log of {server.directory.name}", "\n".join(lines)))
    return report


@pytest.fixture(scope="session")
def triton(pytestconfig):
    """The shared Triton. Load what you need; to kill or reconfigure one, use `make_triton`."""
    with Triton() as server:
        pytestconfig.stash[SHARED_TRITON] = server
        yield server


@pytest.fixture(scope="module", autouse=True)
def empty_journals(pytestconfig):
    """Which file ran before differs from run to run, and it may have used no `make_daemon`."""
    if server := pytestconfig.stash.get(SHARED_TRITON, None):
        server.reset()


@pytest.fixture(scope="module")
def large_pool_triton():
    """The Triton for a file that has thousands of requests open on streams, and cancels few."""
    with Triton(args=[LARGE_POOL]) as server:
        yield server


@pytest.fixture
def make_triton(request):
    """Starts a Triton for this test alone. Takes the arguments of `Triton`, and `start=False`."""
    with contextlib.ExitStack() as stack:

        def make(*args, start=True, **options):
            server = Triton(*args, **options)
            stack.callback(server.close)
            show_log_on_failure(request, server)
            return server.start() if start else server

        yield make


@pytest.fixture
def make_daemon(request, make_triton):
    """Starts a daemon. Takes the arguments of `Daemon`, and `start=False`.

    The upstream is the shared Triton unless one is given. After the test the daemon must stop
    cleanly; it does so before the Tritons of `make_triton`, which is why it depends on that.
    """
    with contextlib.ExitStack() as stack:

        def make(upstream=None, *, start=True, **options):
            if upstream is None:
                upstream = request.getfixturevalue("triton")
                show_log_on_failure(request, upstream)
            server = Daemon(upstream, **options)
            if server.triton:
                stack.callback(server.triton.reset)
            stack.callback(server.close)
            if server.triton:
                stack.callback(server.triton.open_gates)
            show_log_on_failure(request, server)
            return server.start() if start else server

        yield make


@pytest.fixture
def daemon(make_daemon):
    """A daemon in front of the shared Triton, with both of its ports."""
    return make_daemon(http=True)


@pytest.fixture
def wait_until():
    return support.wait_until
