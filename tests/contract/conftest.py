import contextlib

import pytest

pytest.register_assert_rewrite("contract.direct")

from api.conftest import connect, framing, gate, models  # noqa: E402, F401
from contract.direct import Direct  # noqa: E402
from contract.fake_triton import FakeTriton  # noqa: E402
from support import Triton, wait_until  # noqa: E402


@pytest.fixture
def route():
    """The fake has no HTTP port, and the framing makes no difference upstream."""
    return "lane-grpc"


@pytest.fixture(scope="package")
def triton_with():
    """Gives a real Triton that was started with those flags."""
    with contextlib.ExitStack() as stack:
        started = {}

        def get(args):
            if args not in started:
                started[args] = stack.enter_context(Triton(["echo"], args=args))
            return started[args]

        yield get


@pytest.fixture
def upstream(release, triton, triton_with):
    if not release.fake:
        yield triton_with(release.args) if release.args else triton
        return
    fake = FakeTriton(
        triton.grpc_address, release.version, release.args, misses_marks=release.misses_marks
    )
    with contextlib.closing(fake):
        yield fake


@pytest.fixture
def direct(upstream, triton):
    with contextlib.closing(Direct(upstream.grpc_address)) as direct:
        yield direct
    triton.reset()


@pytest.fixture
def daemon(upstream, direct, triton, make_daemon):
    """A daemon that has found the upstream. Once it has stopped, nothing may be left there."""
    daemon = make_daemon(upstream.grpc_address)
    wait_until(lambda: daemon.status()["upstream"].get("ready"), "the daemon to find Triton")
    yield daemon
    triton.open_gates()
    daemon.stop()
    real = triton if isinstance(upstream, FakeTriton) else upstream
    assert not real.registrations(daemon.region_prefix)


@pytest.fixture
def client(connect, daemon):  # noqa: F811
    return connect(daemon, "client")
