"""Fixtures for the GPU tests, which are one suite on two back ends.

They run on the emulated driver unless TENSORLEASE_TEST_CUDA is "hardware", as on_hardware.py and
the bundle set it. Triton is always the real one.
"""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import pytest

from cuda.harness.client import Client
from cuda.harness.driver import Driver
from cuda.harness.emulation import Emulation
from cuda.harness.kernel import add_kernel_model
from cuda.harness.machine import Machine
from cuda.harness.remote import Remote


class Cuda:
    """One test's way to the GPUs. `visible` is as in `Machine`."""

    def __init__(self, request, machine, stack):
        self.devices = machine.devices
        # None on hardware. A test that cannot do without takes the fixture of this name.
        self.emulation = machine.emulation
        # A real driver's own use of memory grows and shrinks a little. Leaks here are twice this.
        self.slack = 0 if machine.emulation else 32 << 20
        self._request = request
        self._machine = machine
        self._stack = stack

    @property
    def triton(self):
        """The shared Triton that sees all GPUs. Load Python models only."""
        return self._request.getfixturevalue("upstreams")(None)

    def triton_seeing(self, visible):
        self._need(visible)
        return self._request.getfixturevalue("upstreams")(tuple(visible))

    def own_triton(self, *, shape_tensor=False, **env):
        """A Triton for this test alone, with the model `add_one`."""
        make_triton = self._request.getfixturevalue("make_triton")
        triton = make_triton(env=self._machine.triton_env() | env)
        add_kernel_model(triton, shape_tensor=shape_tensor)
        return triton

    def env(self, visible=None):
        """What to add to the environment of a client process."""
        self._need(visible)
        return self._machine.env(visible)

    def daemon(self, upstream=None, *, visible=None, http=True, env=None, **options):
        """Starts a daemon, by default in front of `triton`. Takes the options of `Daemon`."""
        upstream = upstream or self.triton
        make_daemon = self._request.getfixturevalue("make_daemon")
        daemon = make_daemon(upstream, http=http, env=self.env(visible) | (env or {}), **options)
        self._request.getfixturevalue("daemon_pids").append(daemon.pid)
        return daemon

    def spawn(self, factory=Driver, *args, visible=None, **options):
        """Makes an object in a new process, which is killed after the test."""
        remote = Remote(self.env(visible), factory, *args, **options)
        self._stack.callback(remote.kill)
        return remote

    def client(self, daemon, *, visible=None):
        """A session by the generated stubs, in a process of its own."""
        return self.spawn(Client, daemon.target, visible=visible)

    def used_bytes(self, device=0):
        return self._machine.memory(self.devices[device])[0]

    def total_bytes(self, device=0):
        return self._machine.memory(self.devices[device])[1]

    def need_devices(self, count):
        if len(self.devices) < count:
            pytest.skip(f"needs {count} GPUs")

    def _need(self, visible):
        self.need_devices(max(visible or [0]) + 1)


@pytest.fixture(scope="session")
def machine():
    on_hardware = os.environ.get("TENSORLEASE_TEST_CUDA") == "hardware"
    with tempfile.TemporaryDirectory(prefix="cuda-") as folder:
        emulation = None if on_hardware else Emulation(Path(folder))
        with contextlib.closing(Machine(emulation)) as gpus:
            yield gpus


@pytest.fixture(scope="session")
def upstreams(machine):
    """Gives the Triton that sees those GPUs, started when first asked for."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda visible: stack.enter_context(machine.upstream(visible)))


@pytest.fixture(autouse=True)
def daemon_pids(machine):
    """Judges a test's use of the emulated driver, after all of its processes have ended."""
    pids = []
    if machine.emulation:
        machine.emulation.reset()
    yield pids
    if machine.emulation:
        machine.emulation.judge(pids)


@pytest.fixture
def cuda(request, machine, make_daemon):
    """It depends on `make_daemon` so that its clients end before the daemons do."""
    with contextlib.ExitStack() as stack:
        yield Cuda(request, machine, stack)


@pytest.fixture
def emulation(machine):
    """The emulated driver's records and faults. On hardware the test is skipped."""
    return machine.emulation or pytest.skip("needs the emulated driver")


@pytest.fixture
def served(request, cuda):
    """A daemon whose Triton has `simple` loaded. The parameter "grpc" or "http" is its route."""
    route = getattr(request, "param", None)
    cuda.triton.load("simple")
    return cuda.daemon(http=route != "grpc")


@pytest.fixture
def stubs(cuda, served):
    """A client of that daemon."""
    return cuda.client(served)
