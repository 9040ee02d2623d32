"""CUDA regions through Triton's API, and GPU leases that are copied. On the emulated driver."""

import base64
import contextlib

import numpy as np
import pytest

from api.tensors import assert_same
from api.users import ALICE, needs_root
from contract.fake_triton import FakeTriton
from cuda.conftest import cuda, daemon_pids, machine, upstreams  # noqa: F401
from dropin.app import fails
from dropin.cuda_app import CudaApp, Leasing
from dropin.memory import room, shared
from dropin.watching import forget_regions, leases, wait_for_triton
from support import wait_until

ROW = np.arange(16, dtype=np.int32).reshape(1, 16)
SIZE = 2 * ROW.nbytes


@pytest.fixture(autouse=True)
def models(cuda):  # noqa: F811
    cuda.triton.load("simple")


@pytest.fixture
def gpus(cuda):  # noqa: F811
    return cuda


def request_in(inputs, outputs):
    """A request to `simple` in those regions."""
    return {
        "inputs": [shared(f"INPUT{n}", ROW, inputs, n * ROW.nbytes) for n in (0, 1)],
        "outputs": [room(f"OUTPUT{n}", outputs, n * ROW.nbytes, ROW.nbytes) for n in (0, 1)],
    }


def prepare(app, device=0):
    for name in "input", "output":
        app.cuda_region(name, SIZE, device)


def assert_adds(app, factor):
    app.write("input", factor * ROW, ROW)
    app.infer("simple", **request_in("input", "output"))
    assert_same(app.read("output", 2, 1, 16), np.stack([(factor + 1) * ROW, (factor - 1) * ROW]))


def program(app, file):
    prepare(app, device=1)
    assert_adds(app, 3)
    assert app.cuda_names() == ["input", "output"]
    assert app.names() == []

    host = app.register("host", file)
    app.infer("simple", **request_in("input", "host"))
    assert host.holds(4 * ROW)
    with fails("ALREADY_EXISTS", "'input'"):
        app.register("input", file)
    with fails("ALREADY_EXISTS", "'host'"):
        app.cuda_region("host", SIZE)
    with fails("NOT_FOUND", "registered as CUDA"):
        app.call("get_system_shared_memory_status", "input")
    with fails("INVALID_ARGUMENT", "'input'"):
        app.infer("simple", [shared("INPUT0", ROW, "input", SIZE - 4)])
    with fails("INVALID_ARGUMENT"):
        app.call("register_cuda_shared_memory", "bad", base64.b64encode(bytes(64)), 0, SIZE)

    app.unregister("input")
    assert app.cuda_names() == ["input", "output"]
    return app.told()


def test_a_program_is_told_the_same(gpus, files):
    file = files.create()
    expected = program(gpus.spawn(CudaApp, gpus.triton.grpc_address), file)
    forget_regions(gpus.triton)
    assert program(gpus.spawn(CudaApp, gpus.daemon().target), file) == expected


def test_names_are_private_and_go_with_their_process(gpus):
    daemon = gpus.daemon()
    first, second = (gpus.spawn(CudaApp, daemon.target) for _ in range(2))
    for app in first, second:
        prepare(app)
    assert_adds(first, 3)
    assert [lease["borrowed"] for lease in leases(daemon)] == [True] * 4

    # The emulated driver fails the test if memory is freed while Triton has it open.
    first.call("unregister_cuda_shared_memory")
    first.free("input")
    first.free("output")
    assert (first.cuda_names(), len(daemon.registrations())) == ([], 2)
    assert_adds(second, 5)
    second.kill()
    wait_until(lambda: not daemon.registrations(), "the dead process's regions to go")


def test_a_handle_of_the_wrong_length_never_reaches_triton(gpus):
    daemon = gpus.daemon()
    app = gpus.spawn(CudaApp, daemon.target)
    for length in 0, 63, 65:
        with fails("INVALID_ARGUMENT"):
            app.call("register_cuda_shared_memory", "bad", base64.b64encode(bytes(length)), 0, 4)
    assert not int(daemon.status()["counters"].get("registrations", 0))


def test_the_handle_of_a_lease_is_refused(gpus):
    daemon = gpus.daemon()
    lease = gpus.client(daemon).lease()
    handle = base64.b64encode(lease.cuda_ipc_handle)
    with fails("PERMISSION_DENIED"):
        gpus.spawn(CudaApp, daemon.target).call("register_cuda_shared_memory", "x", handle, 0, 4)


@needs_root
def test_a_handle_that_another_user_has_registered_is_refused(gpus, spawn):
    daemon = gpus.daemon()
    owner = gpus.spawn(CudaApp, daemon.target)
    registration = "register_cuda_shared_memory", "mine", owner.allocate("mine", SIZE), 0, SIZE
    owner.call(*registration)
    with fails("PERMISSION_DENIED"):
        spawn(daemon, uid=ALICE).call(*registration)


def test_cuda_regions_count_against_quotas(gpus):
    daemon = gpus.daemon(config={"limits": {"per_session": {"gpu_memory": "1MiB"}}})
    app = gpus.spawn(CudaApp, daemon.target)
    app.cuda_region("first", 1 << 20)
    with fails("RESOURCE_EXHAUSTED"):
        app.cuda_region("second", SIZE)


def test_gpu_leases_are_copied_but_not_a_programs_own_gpu_memory(gpus):
    with contextlib.closing(FakeTriton(gpus.triton.grpc_address, "2.68.0")) as fake:
        config = {"upstream": {"copy_fallback": True}}
        daemon = wait_for_triton(gpus.daemon(fake.grpc_address, http=False, config=config))
        assert_same(gpus.spawn(Leasing).add(daemon.socket, 3 * ROW, ROW), 4 * ROW)
        app = gpus.spawn(CudaApp, daemon.target)
        prepare(app)
        with fails(None, "does not copy GPU memory"):
            assert_adds(app, 3)
        app.kill()
        daemon.stop()
