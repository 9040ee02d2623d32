"""The emulated driver is strict: each of its rules is broken here once, and seen to be caught."""

import signal

import pytest

from cuda.harness.client import BLOCK, MIB
from cuda.harness.driver import CAPTURE_RELAXED, CudaError, Driver
from cuda.harness.emulation import Status
from doctor.report import STRANGER, needs_root

BLOCKING = 0


@pytest.fixture
def owner(cuda, emulation):
    driver = cuda.spawn()
    driver.use(0)
    return driver


@pytest.fixture
def importer(cuda, emulation):
    driver = cuda.spawn()
    driver.use(0)
    return driver


@pytest.fixture
def shared(owner, importer):
    """One zeroed allocation, as the owner's pointer and the importer's."""
    pointer = owner.allocate(BLOCK)
    owner.write(pointer, bytes(BLOCK))
    return pointer, importer.open(owner.export(pointer))


@pytest.fixture
def breaks(emulation):
    def check(rule, function, *args):
        with pytest.raises(CudaError):
            function(*args)
        [violation] = emulation.take_violations()
        assert rule in violation

    return check


def test_device_memory_faults_when_the_host_touches_it(owner):
    with pytest.raises(ChildProcessError, match=f"status {-signal.SIGSEGV}"):
        owner.touch(owner.allocate(BLOCK))


def test_new_memory_is_dirty(owner):
    assert 0 not in owner.read(owner.allocate(BLOCK), BLOCK)


def test_processes_share_memory_by_its_handle(owner, importer, shared):
    importer.write(shared[1] + 5, b"frame")
    assert owner.read(shared[0] + 4, 7) == b"\0frame\0"


def test_an_exporter_cannot_open_its_own_handle(owner, breaks):
    breaks("its own exporter", owner.open, owner.export(owner.allocate(BLOCK)))


def test_memory_cannot_be_freed_until_its_importer_has_closed_it_each_time(
    owner, importer, shared, breaks
):
    assert importer.open(owner.export(shared[0])) == shared[1]
    for _ in range(2):
        breaks(f"under an importer, process {importer.pid}", owner.free, shared[0])
        importer.close(shared[1])
    owner.free(shared[0])


def test_an_importer_that_dies_lets_go(cuda, owner, importer, shared):
    importer.kill()
    owner.free(shared[0])
    assert cuda.used_bytes() == 0


def test_an_exporter_that_dies_takes_its_memory_along(cuda, owner, importer):
    handle = owner.export(owner.allocate(BLOCK))
    assert (cuda.used_bytes(0), cuda.used_bytes(1)) == (BLOCK, 0)
    owner.kill()
    assert cuda.used_bytes() == 0
    with pytest.raises(CudaError, match="INVALID_HANDLE"):
        importer.open(handle)


def test_calls_need_initialisation_and_a_context(cuda, breaks):
    driver = cuda.spawn(Driver, initialize=False)
    breaks("before cuInit", driver.devices)
    driver.call("cuInit", 0)
    breaks("no context is current", driver.allocate, BLOCK)
    driver.use(0)
    pointer = driver.allocate(BLOCK)
    breaks("destroyed with memory in it", driver.call, "cuDevicePrimaryCtxRelease_v2", 0)
    driver.free(pointer)
    driver.call("cuDevicePrimaryCtxRelease_v2", 0)
    breaks("was released", driver.allocate, BLOCK)
    breaks("more often than retained", driver.call, "cuDevicePrimaryCtxRelease_v2", 0)


def test_memory_cannot_be_used_from_the_wrong_device(owner, importer, shared, breaks):
    importer.use(1)
    breaks("wrong device", importer.read, shared[1], 1)
    breaks("wrong device", importer.write, shared[1], b"x")
    breaks("wrong device", importer.copy, shared[1], shared[1] + 1, 1)
    breaks("wrong device", importer.close, shared[1])


def test_the_wrong_device_opens_a_handle_unless_there_is_no_peer_access(emulation, owner, importer):
    owner.write(pointer := owner.allocate(BLOCK), b"frame")
    importer.use(1)
    assert importer.read(importer.open(owner.export(pointer)), 5) == b"frame"
    [violation] = emulation.take_violations()
    assert "peer access" in violation

    emulation.switch_on("no-peer-access")
    with pytest.raises(CudaError, match="PEER_ACCESS_UNSUPPORTED"):
        importer.open(owner.export(owner.allocate(BLOCK)))


@needs_root
def test_a_handle_opens_only_for_its_owners_uid_unless_switched(cuda, emulation, owner):
    stranger = cuda.spawn(uid=STRANGER)
    stranger.use(0)
    pairs = (owner, stranger), (stranger, owner)
    for exporter, importer in pairs:
        with pytest.raises(CudaError, match="INVALID_VALUE"):
            importer.open(exporter.export(exporter.allocate(BLOCK)))

    emulation.switch_on("ipc-between-users")
    for exporter, importer in pairs:
        exporter.write(pointer := exporter.allocate(BLOCK), b"frame")
        assert importer.read(importer.open(exporter.export(pointer)), 5) == b"frame"


def test_a_capture_is_spoiled_by_calls_that_wait_and_in_any_mode_by_waiting_for_all(owner, breaks):
    def spoils(function, *args):
        stream = owner.begin_capture()
        breaks("while a stream is captured", function, *args)
        with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
            owner.end_capture(stream)

    spoils(owner.allocate, BLOCK)
    spoils(owner.synchronize)
    owner.set_capture_mode(CAPTURE_RELAXED)
    spoils(owner.call, "cuCtxSynchronize")
    stream = owner.begin_capture()
    owner.free(owner.allocate(BLOCK))
    owner.end_capture(stream)


def test_calls_must_keep_to_their_allocation_and_its_rules(owner, importer, shared, breaks):
    breaks("not within one allocation", importer.read, shared[1] + BLOCK - 1, 2)
    breaks("not the start", owner.export, shared[0] + 256)
    breaks("this process allocated", importer.free, shared[1])
    breaks("this process opened", owner.close, shared[0])
    breaks("not whole 2 MiB", owner.export, owner.allocate(MIB))
    breaks("no bytes", owner.allocate, 0)
    breaks("lazy peer access", importer.open, owner.export(shared[0]), 0)
    breaks("no such stream", importer.synchronize, 12345)


def test_work_is_not_done_until_its_own_stream_is_synchronised(owner, importer, shared, breaks):
    side = importer.create_stream()
    importer.queue_write(shared[1], b"a")
    importer.queue_write(shared[1] + 1, b"b", side)
    assert owner.read(shared[0], 2) == b"\0\0"
    importer.synchronize()
    assert owner.read(shared[0], 2) == b"a\0"
    breaks("still queued", importer.close, shared[1])
    importer.synchronize(side)
    assert owner.read(shared[0], 2) == b"ab"


def test_work_on_the_default_stream_waits_for_blocking_streams(owner, importer, shared):
    blocking = importer.create_stream(BLOCKING)
    importer.queue_write(shared[1], b"aa", blocking)
    importer.queue_write(shared[1] + 1, b"b")
    importer.queue_write(shared[1] + 2, b"c", blocking)
    importer.synchronize()
    assert owner.read(shared[0], 3) == b"ab\0"


def test_each_process_sees_its_own_visible_devices(cuda, emulation):
    first, second = cuda.devices
    assert first != second
    assert cuda.spawn(visible=[1, 0]).devices() == [second, first]
    assert cuda.spawn(visible=[1]).devices() == [second]
    with pytest.raises(CudaError, match="NO_DEVICE"):
        cuda.spawn(visible=[])


def test_a_device_runs_out_of_memory(cuda, owner):
    owner.allocate(BLOCK)
    with pytest.raises(CudaError, match="OUT_OF_MEMORY"):
        owner.allocate(cuda.total_bytes() - MIB)


def test_an_injected_error_hits_one_process_and_passes(emulation, owner, importer):
    with emulation.failing("cuMemAlloc", owner.pid, Status.OUT_OF_MEMORY):
        with pytest.raises(CudaError, match="OUT_OF_MEMORY"):
            owner.allocate(BLOCK)
        importer.allocate(BLOCK)
    owner.allocate(BLOCK)
    assert [call.status for call in emulation.calls("cuMemAlloc", owner.pid)] == [2, 0]


def test_a_sticky_error_breaks_one_context_for_good(emulation, owner):
    sticky = emulation.failing("cuMemAlloc", owner.pid, Status.ILLEGAL_ADDRESS, sticky=True)
    with sticky, pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        owner.allocate(BLOCK)
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        owner.synchronize()
    owner.use(1)
    owner.allocate(BLOCK)
    assert emulation.contexts(owner.pid) == [0, 1]


def test_a_violation_or_a_call_on_a_daemons_loop_is_found_after_the_test(emulation, owner):
    with pytest.raises(CudaError):
        owner.allocate(0)
    with pytest.raises(AssertionError, match="no bytes"):
        emulation.judge(daemon_pids=[])
    emulation.judge(daemon_pids=[])
    with pytest.raises(AssertionError, match="on its loop"):
        emulation.judge(daemon_pids=[owner.pid])
