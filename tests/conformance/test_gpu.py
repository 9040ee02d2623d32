"""GPU leases, on the emulated driver."""

import contextlib
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest

from conformance.checks import cancel
from conformance.driver import refused
from conformance.tensors import noise, same
from cuda.harness.driver import Driver as Cuda
from cuda.harness.emulation import Emulation, Status
from cuda.harness.machine import Machine
from cuda.harness.remote import Remote
from support import wait_until
from support.repository import identity_config

MODEL = "bytes_on_gpu"


@pytest.fixture(scope="module")
def machine():
    with tempfile.TemporaryDirectory(prefix="cuda-") as folder:
        with contextlib.closing(Machine(Emulation(Path(folder)))) as gpus:
            yield gpus


@pytest.fixture(scope="module")
def triton(machine):
    with machine.upstream() as server:
        server.add_model(MODEL, identity_config("UINT8", python=True))
        yield server


@pytest.fixture(scope="module")
def driver_env(machine):
    return machine.env()


@pytest.fixture
def daemon(machine, triton, make_daemon):
    yield make_daemon(triton, env=machine.env())
    assert not machine.emulation.take_violations()


@pytest.fixture
def copies_through_the_daemon(language):
    if language in ("python", "cpp"):
        pytest.skip("this library opens GPU memory itself")


def lease_on_gpu(model, size):
    return model.make("lease", shapes={"INPUT0": [size], "OUTPUT0": [size]}, memory="cuda")


def test_a_gpu_lease_gives_right_answers_beyond_one_chunk(load, daemon):
    size = 17 << 20
    lease = lease_on_gpu(load(MODEL), size)
    assert [each["memory"][:4] for each in daemon.status()["leases"]] == ["GPU-"]
    for sent in (noise(size), noise(5)):
        assert same(lease.run({"INPUT0": sent})["OUTPUT0"], sent)
    lease.close()


@pytest.mark.parametrize("pooled", [False, True], ids=["lease", "pool"])
def test_a_gpu_lease_starts_as_zeros(load, pooled):
    model, layout = load(MODEL), {"shapes": {"INPUT0": [64], "OUTPUT0": [64]}, "memory": "cuda"}
    pool = model.make("pool", size=1, **layout) if pooled else None
    for _ in range(2):
        lease = pool.make("acquire") if pooled else model.make("lease", **layout)
        assert same(lease.run()["OUTPUT0"], np.zeros(64, np.uint8))
        assert same(lease.run({"INPUT0": noise(64)})["OUTPUT0"], noise(64))
        lease.close()
    if pooled:
        pool.close()


def test_the_raw_handle_opens_the_leases_memory(load, machine):
    lease, sent = lease_on_gpu(load(MODEL), 64), noise(64)
    lease.call("write", inputs={"INPUT0": sent})
    shared = lease.call("gpu_handle")

    cuda = Remote(machine.env(), Cuda)
    try:
        cuda.use(shared["device"])
        pointer = cuda.open(bytes.fromhex(shared["handle"]))
        offset = cuda.read(pointer, cuda.size_of(pointer)).index(sent.tobytes())
        cuda.write(pointer + offset, bytes(range(64)))
        cuda.close(pointer)
    finally:
        cuda.kill()
    assert same(lease.run()["OUTPUT0"], np.arange(64, dtype=np.uint8))
    lease.close()


def test_a_gpu_lease_is_lost_with_the_daemon(load, daemon):
    model, sent = load(MODEL), noise(64)
    lease = lease_on_gpu(model, 64)
    daemon.restart(signal.SIGUSR2)
    wait_until(lambda: not daemon.status()["sessions"][0].get("awaiting_resume"), "resumption")
    with refused("LEASE_LOST"):
        lease.run({"INPUT0": sent})
    lease.close()
    with contextlib.closing(lease_on_gpu(model, 64)) as another:
        assert same(another.run({"INPUT0": sent})["OUTPUT0"], sent)


def test_without_a_gpu_the_lease_is_refused(connect, make_daemon, triton):
    model = connect(make_daemon(triton, env={"CUDA_VISIBLE_DEVICES": ""})).model(MODEL)
    with refused("MEMORY_UNAVAILABLE", retryable=False):
        lease_on_gpu(model, 64)


def test_a_gpu_lease_is_written_without_waiting_for_an_abandoned_request(load, triton):
    lease = lease_on_gpu(load(MODEL), 64)
    with triton.gate() as gate:
        cancel(lease, gate)
        for size in (64, 63, 62):
            lease.call("write", inputs={"INPUT0": noise(size)})
            with refused("TIMEOUT", outcome="NOT_RUN"):
                lease.run(timeout_ms=50)
    assert same(lease.run()["OUTPUT0"], noise(62))
    lease.close()


@pytest.mark.usefixtures("copies_through_the_daemon")
def test_a_request_waits_for_an_abandoned_copy_from_the_gpu(load, daemon, machine):
    lease, sent = lease_on_gpu(load(MODEL), 64), noise(64)
    lease.call("write", inputs={"INPUT0": sent})
    with machine.emulation.stalling("cuMemcpyDtoH", daemon.pid) as wait_for_stall:
        abandoned = lease.start("run")
        wait_for_stall()
        abandoned.give_up()
        with refused("TIMEOUT", outcome="NOT_RUN"):
            lease.run(timeout_ms=300)
    assert same(lease.run()["OUTPUT0"], sent)
    lease.close()


@pytest.mark.usefixtures("copies_through_the_daemon")
def test_a_lease_that_is_lost_after_its_run_says_which_request_ran(load, daemon, machine):
    lease = lease_on_gpu(load(MODEL), 64)
    fault = Status.ECC_UNCORRECTABLE
    with machine.emulation.failing("cuMemcpyDtoH", daemon.pid, fault, sticky=True):
        with refused("LEASE_LOST", outcome="RAN"):
            lease.run({"INPUT0": noise(64)})
    with refused("LEASE_LOST", outcome="NOT_RUN"):
        lease.run()
    lease.close()
