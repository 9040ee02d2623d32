"""Where there can be no GPU lease, "cuda" says why and "auto" gives host memory."""

import contextlib
import ctypes.util
from pathlib import Path

import pytest

from cuda.harness.client import AUTO, CUDA, HOST, Refused, laid_out, side_by_side, span
from cuda.harness.emulation import Status
from support import wait_until


def check_falls_back(client, reason, cause):
    """Checks "cuda" and "auto", by size and by layout. `cause` is in every explanation."""
    for lease in (client.lease, lambda: client.lease_layout("simple")):
        with pytest.raises(Refused, match=f"{reason}.*{cause}"):
            lease()
    wait_until(lambda: not client.status().leases, "the refused leases to go")

    by_size, by_layout = client.lease(memory=AUTO), client.lease_layout("simple", AUTO)
    for lease in (by_size, *by_layout.leases):
        assert (lease.memory, lease.device, lease.cuda_ipc_handle) == (HOST, "", b"")
        assert cause in lease.fallback_reason
    client.add_sub(side_by_side(by_size))
    client.add_sub(laid_out(by_layout.layout))

    wait_until(lambda: len(client.status().leases) == 2, "the refused leases to go")
    for listed in client.status().leases:
        assert listed.memory == "host"
        assert cause in listed.fallback_reason


def test_auto_gives_gpu_memory_where_it_can(stubs):
    response = stubs.lease_layout("simple", AUTO)
    for lease in (stubs.lease(memory=AUTO), *response.leases):
        assert (lease.memory, lease.fallback_reason) == (CUDA, "")
    stubs.add_sub(laid_out(response.layout))


@pytest.mark.parametrize("cause", ["no CUDA driver", "driver is too old"])
def test_without_a_driver_all_else_works_and_status_says_why(
    cuda, emulation, make_daemon, tmp_path, cause
):
    if cause == "driver is too old":
        # Any library will do that loads and lacks the driver's functions.
        mapped = Path("/proc/self/maps").read_text().split()
        (tmp_path / "libcuda.so.1").symlink_to(next(f for f in mapped if f.endswith("/libm.so.6")))
    elif ctypes.util.find_library("cuda"):
        pytest.skip("this host has a CUDA driver")
    cuda.triton.load("simple")
    daemon = make_daemon(cuda.triton, env={"LD_LIBRARY_PATH": str(tmp_path)})

    assert cause in daemon.status()["cuda_unavailable"]
    check_falls_back(cuda.client(daemon), "MEMORY_UNAVAILABLE", cause)
    assert cause in daemon.run("status").stdout


def test_without_a_gpu(cuda):
    cuda.triton.load("simple")
    client = cuda.client(cuda.daemon(visible=[]))

    check_falls_back(client, "MEMORY_UNAVAILABLE", "finds no GPU")
    assert "CUDA_ERROR_NO_DEVICE" in client.status().cuda_unavailable


def test_on_a_gpu_without_ipc(cuda, emulation, served, stubs):
    with emulation.failing("cuIpcGetMemHandle", served.pid, Status.NOT_SUPPORTED):
        check_falls_back(stubs, "MEMORY_UNAVAILABLE", "cannot share memory")

    assert "cannot share memory" in stubs.status().cuda_unavailable
    assert emulation.count("cuMemAlloc", served.pid) == 1, "the daemon should ask only once"
    assert cuda.used_bytes() == 0


def test_on_a_gpu_that_another_process_has_to_itself(emulation, served, stubs):
    with emulation.failing("cuDevicePrimaryCtxRetain", served.pid, Status.DEVICE_UNAVAILABLE):
        check_falls_back(stubs, "MEMORY_UNAVAILABLE", "compute mode")
    assert stubs.lease(memory=AUTO).memory == CUDA


def test_with_a_triton_that_cannot_open_handles(cuda):
    triton = cuda.triton_seeing([])
    triton.load("simple")
    client = cuda.client(cuda.daemon(triton))

    check_falls_back(client, "REGISTRATION_FAILED", "namespace")
    if cuda.emulation:
        assert cuda.used_bytes() == 0


def test_a_daemon_that_misses_the_pipes_of_mps_says_so(cuda, emulation, tmp_path):
    pipes = {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)}
    client = cuda.client(cuda.daemon(cuda.own_triton(**pipes), env=pipes))
    emulation.switch_on("mps")
    with pytest.raises(Refused, match=f"MEMORY_UNAVAILABLE.*MPS.*{tmp_path.name}.*private /tmp"):
        client.lease()

    (tmp_path / "control").touch()
    assert client.lease().memory == CUDA


def test_auto_does_not_hide_that_a_gpu_is_full(cuda, stubs):
    with pytest.raises(Refused, match=f"OUT_OF_MEMORY.*{cuda.devices[0]}"):
        stubs.lease(cuda.total_bytes() + 1, AUTO)


def test_a_gpu_too_full_for_a_context_is_out_of_memory(emulation, served, stubs):
    full = emulation.failing("cuDevicePrimaryCtxRetain", served.pid, Status.OUT_OF_MEMORY)
    with full, pytest.raises(Refused, match="OUT_OF_MEMORY.*context"):
        stubs.lease()
    assert stubs.lease().memory == CUDA


def test_an_error_that_passes_costs_no_lease_and_no_memory(cuda, emulation, served, stubs):
    lease = stubs.lease()
    before = cuda.used_bytes()

    copying = emulation.failing("cuMemcpyDtoH", served.pid, Status.INVALID_VALUE)
    with copying, pytest.raises(Refused, match="INTERNAL.*CUDA_ERROR_INVALID_VALUE"):
        stubs.read(span(lease))
    zeroing = emulation.failing("cuMemsetD8", served.pid, Status.INVALID_VALUE)
    with zeroing, pytest.raises(Refused, match="CUDA_ERROR_INVALID_VALUE"):
        stubs.lease()

    assert cuda.used_bytes() == before
    assert not stubs.status().cuda_unavailable
    stubs.add_sub(side_by_side(lease))


MEETS_THE_ERROR = {
    "cuMemcpyHtoD": lambda client, lease: client.write(span(lease), b"frame"),
    "cuMemcpyDtoH": lambda client, lease: client.read(span(lease)),
    "cuMemAlloc": lambda client, lease: client.lease(),
    "cuMemFree": lambda client, lease: client.release(lease),
}


@pytest.mark.parametrize("function", MEETS_THE_ERROR)
def test_after_a_sticky_error_that_gpus_leases_are_lost_and_the_rest_go_on(
    cuda, emulation, served, stubs, function
):
    neighbour = cuda.client(served)
    doomed = neighbour.lease()
    spared = [neighbour.lease(memory=HOST), neighbour.lease(device=cuda.devices[1])]
    lease = stubs.lease()

    with emulation.failing(function, served.pid, Status.ECC_UNCORRECTABLE, sticky=True):
        with contextlib.suppress(Refused):
            MEETS_THE_ERROR[function](stubs, lease)
        loss = neighbour.next_loss()

    assert loss.lease_ids == [doomed.id]
    assert "ECC_UNCORRECTABLE" in loss.error.message
    status = neighbour.status()
    assert {each.id: each.state for each in status.leases}[doomed.id] == "lost"
    assert "ECC_UNCORRECTABLE" in status.cuda_unavailable
    with pytest.raises(Refused, match="LEASE_LOST.*ECC_UNCORRECTABLE"):
        neighbour.add_sub(side_by_side(doomed))
    with pytest.raises(Refused, match="LEASE_LOST"):
        neighbour.read(span(doomed))
    with pytest.raises(Refused, match="MEMORY_UNAVAILABLE.*Restart the daemon"):
        neighbour.lease()
    assert neighbour.lease(memory=AUTO).memory == HOST
    for lease in spared:
        neighbour.add_sub(side_by_side(lease))

    stubs.kill()
    neighbour.kill()
    served.wait_until_empty()


def test_the_call_that_meets_a_sticky_error_is_told_that_its_lease_is_lost(
    emulation, served, stubs
):
    lease = stubs.lease()
    sticky = emulation.failing("cuCtxSynchronize", served.pid, Status.ILLEGAL_ADDRESS, sticky=True)
    with sticky, pytest.raises(Refused, match="LEASE_LOST.*ILLEGAL_ADDRESS"):
        stubs.write(span(lease), b"frame")
