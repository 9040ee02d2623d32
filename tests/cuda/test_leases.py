"""Leasing GPU memory: what a lease is, which GPU it is on, and how much there is."""

import random

import pytest

from cuda.harness.client import BLOCK, CUDA, HOST, MIB, Refused, side_by_side, span
from support import wait_until


def usage(client, name):
    return next(memory for memory in client.status().memory if memory.name == name)


@pytest.mark.parametrize(("asked", "whole"), [(1, BLOCK), (BLOCK + 1, 2 * BLOCK)])
def test_a_lease_is_zeroed_registered_and_in_whole_blocks(cuda, served, stubs, asked, whole):
    lease = stubs.lease(asked)

    assert (lease.memory, lease.device, lease.path) == (CUDA, cuda.devices[0], "")
    assert len(lease.cuda_ipc_handle) == 64
    assert asked <= lease.byte_size <= stubs.allocation_size(lease) == whole
    assert stubs.load(span(lease, size=whole)) == bytes(whole)
    assert len(served.registrations()) == 1
    [listed] = stubs.status().leases
    assert (listed.memory, listed.state, listed.registration) == (lease.device, "leased", "ready")
    assert usage(stubs, lease.device).leased_bytes == whole
    assert not stubs.status().cuda_unavailable


def test_a_new_lease_has_none_of_the_last_ones_bytes(served, stubs):
    first = stubs.lease()
    stubs.store(span(first), b"\xff" * BLOCK)
    stubs.release(first)
    wait_until(lambda: not stubs.status().leases)

    second = stubs.lease()
    assert second.cuda_ipc_handle != first.cuda_ipc_handle
    assert stubs.load(span(second, size=BLOCK)) == bytes(BLOCK)


def test_write_and_read_reach_the_same_bytes_as_the_device_pointer(stubs):
    lease = stubs.lease(2 * BLOCK)
    data = random.Random(0).randbytes(3 * MIB)
    where = span(lease, 2 * BLOCK - len(data), len(data))

    stubs.write(where, data)
    assert stubs.load(where) == data
    stubs.store(where, data[::-1])
    assert stubs.read(where) == data[::-1]
    assert stubs.read(span(lease, where.offset - 8, 8)) == bytes(8)


def test_write_and_read_keep_within_the_lease(stubs):
    lease = stubs.lease()
    with pytest.raises(Refused, match="SLICE_OUT_OF_RANGE"):
        stubs.write(span(lease, BLOCK - 1), b"ab")
    with pytest.raises(Refused, match="SLICE_OUT_OF_RANGE"):
        stubs.read(span(lease, BLOCK - 1, 2))
    stubs.write(span(lease, BLOCK - 1), b"a")
    assert stubs.read(span(lease, BLOCK - 1, 1)) == b"a"
    stubs.write(span(lease, BLOCK), b"")
    assert stubs.read(span(lease, BLOCK, 0)) == b""


def test_a_gpu_is_found_by_its_uuid_however_that_is_written(cuda, stubs):
    device = cuda.devices[-1]
    for spelling in (device, device.upper(), device.lower(), device[4:], f"MIG-{device[4:]}"):
        assert stubs.lease(device=spelling).device == device
    assert usage(stubs, device).leased_bytes == 5 * BLOCK


@pytest.mark.parametrize("name", ["GPU-00000000-0000-0000-0000-000000000000", "0", "GPU-"])
def test_an_unknown_gpu_is_refused_with_those_that_there_are(cuda, stubs, name):
    with pytest.raises(Refused, match=f"MEMORY_UNAVAILABLE.*{name}.*{cuda.devices[0]}"):
        stubs.lease(device=name)


def test_the_default_gpu_is_the_first_that_the_daemon_sees(cuda):
    cuda.need_devices(2)
    config = {"cuda": {"devices": {cuda.devices[1]: {"upstream_ordinal": 1}}}}
    client = cuda.client(cuda.daemon(visible=[1], config=config))

    assert client.lease().device == cuda.devices[1]
    with pytest.raises(Refused, match="MEMORY_UNAVAILABLE.*CUDA_VISIBLE_DEVICES"):
        client.lease(device=cuda.devices[0])


def test_a_limit_counts_whole_blocks_and_release_gives_room_back(cuda):
    client = cuda.client(cuda.daemon(config={"cuda": {"limit": "4MiB"}}))
    first = client.lease(1)
    client.lease(1)

    with pytest.raises(Refused, match="OUT_OF_MEMORY.*4 MiB"):
        client.lease(1)
    used = usage(client, first.device)
    assert (used.limit_bytes, used.leased_bytes, used.refused) == (4 * MIB, 4 * MIB, 1)
    client.lease(8 * MIB, HOST)

    client.release(first)
    wait_until(lambda: len(client.status().leases) == 2)
    assert client.lease(1).memory == CUDA


def test_each_gpu_has_a_limit_of_its_own(cuda):
    cuda.need_devices(2)
    small, large = cuda.devices[:2]
    config = {"cuda": {"limit": "2MiB", "devices": {large: {"limit": "6MiB"}}}}
    client = cuda.client(cuda.daemon(config=config))

    client.lease(6 * MIB, device=large)
    client.lease(2 * MIB, device=small)
    for device in (small, large):
        with pytest.raises(Refused, match=f"OUT_OF_MEMORY.*{device}"):
            client.lease(1, device=device)


def test_a_full_gpu_refuses_with_what_is_free_and_goes_on(cuda, stubs):
    with pytest.raises(Refused, match=f"OUT_OF_MEMORY.*{cuda.devices[0]}.*free") as refusal:
        stubs.lease(cuda.total_bytes() + 1)

    assert refusal.value.error.retryable
    wait_until(lambda: not stubs.status().leases, "the refused lease to go")
    used = usage(stubs, cuda.devices[0])
    assert (used.leased_bytes, used.refused) == (0, 1)
    stubs.add_sub(side_by_side(stubs.lease()))


def test_only_a_gpu_that_is_leased_from_gets_a_context(cuda, emulation, served, stubs):
    stubs.add_sub(side_by_side(stubs.lease(memory=HOST)))
    stubs.status()
    assert not emulation.calls(pid=served.pid)

    for _ in range(2):
        stubs.lease(device=cuda.devices[1])
    assert emulation.contexts(served.pid) == [1]
    assert [memory.name for memory in stubs.status().memory] == ["host", cuda.devices[1]]


@pytest.mark.parametrize("function", ["cuInit", "cuDevicePrimaryCtxRetain", "cuMemAlloc"])
def test_a_slow_allocation_holds_up_no_one_else(emulation, served, stubs, function):
    with emulation.stalling(function, served.pid) as wait_for_stall:
        stubs.begin("Lease", byte_size=1, placement={"memory": CUDA})
        wait_for_stall()
        stubs.add_sub(side_by_side(stubs.lease(memory=HOST)))
        assert stubs.status().upstream.ready
    assert stubs.finish().leases[0].memory == CUDA


def test_a_stuck_driver_does_not_use_up_the_threads_of_host_leases(emulation, served, stubs):
    with emulation.stalling("cuMemAlloc", served.pid) as wait_for_stall:
        for _ in range(32):
            stubs.begin("Lease", byte_size=1, placement={"memory": CUDA})
        wait_for_stall()
        stubs.add_sub(side_by_side(stubs.lease(memory=HOST)))
    assert len({stubs.finish().leases[0].id for _ in range(32)}) == 32


def test_a_slow_copy_or_free_holds_up_no_one_else(emulation, served, stubs):
    busy, other = stubs.lease(), stubs.lease()
    with emulation.stalling("cuMemcpyHtoD", served.pid) as wait_for_stall:
        stubs.begin("Write", lease_id=busy.id, data=b"frame")
        wait_for_stall()
        stubs.add_sub(side_by_side(other))
    stubs.finish()

    with emulation.stalling("cuMemFree", served.pid) as wait_for_stall:
        stubs.release(busy)
        wait_for_stall()
        stubs.add_sub(side_by_side(other))
