"""GPU memory goes back when Triton and the client have both let go of it, and no sooner.

On the emulated driver, freeing it while either still has it open fails a test by itself.
"""

import pytest

from cuda.harness.client import CUDA, HOST, MIB, Refused, side_by_side, span
from support import wait_until

LARGE = 64 * MIB


@pytest.fixture
def observer(cuda, served):
    """A client that stays. It has made the daemon's and Triton's contexts, which take memory."""
    client = cuda.client(served)
    client.add_sub(side_by_side(lease := client.lease()))
    client.release(lease)
    wait_until(lambda: not client.status().leases)
    return client


@pytest.fixture
def all_is_returned(cuda, served, observer):
    """Waits until the GPU is as empty as it was before the test's client started."""
    before = cuda.used_bytes()

    def wait():
        wait_until(lambda: not observer.status().leases, "the leases to go")
        wait_until(lambda: cuda.used_bytes() <= before + cuda.slack, "the GPU's memory to be freed")
        assert not served.registrations()
        assert not any(m.leased_bytes or m.draining_bytes for m in observer.status().memory)

    return wait


def wait_until_draining(observer):
    wait_until(lambda: [lease.state for lease in observer.status().leases] == ["draining"])
    # A request through Triton gives a daemon that frees too early the time to do so.
    observer.call("DescribeModel", model="simple")
    assert observer.status().memory[1].draining_bytes == LARGE


def test_release_returns_every_byte(cuda, served, stubs):
    stubs.add_sub(side_by_side(stubs.lease()))
    before = cuda.used_bytes()
    lease = stubs.lease(LARGE)
    stubs.add_sub(side_by_side(lease))
    assert cuda.used_bytes() >= before + LARGE - cuda.slack

    stubs.release(lease)
    wait_until(lambda: cuda.used_bytes() <= before + cuda.slack, "the GPU's memory to be freed")
    assert len(served.registrations()) == 1


def test_a_client_killed_while_idle_returns_every_byte(cuda, served, all_is_returned):
    client = cuda.client(served)
    for device in cuda.devices[:2]:
        client.add_sub(side_by_side(client.lease(LARGE, device=device)))

    client.kill()
    all_is_returned()


@pytest.mark.parametrize("served", ["grpc", "http"], indirect=True)
def test_a_client_killed_in_mid_inference_returns_every_byte_once_triton_is_done(
    cuda, served, observer, all_is_returned
):
    before = cuda.used_bytes()
    client = cuda.client(served)

    with cuda.triton.gate() as gate:
        client.begin_add_sub(side_by_side(client.lease(LARGE)), gate=gate)
        gate.wait_for_arrival()
        client.kill()
        wait_until_draining(observer)
        assert cuda.used_bytes() >= before + LARGE - cuda.slack
        assert len(served.registrations()) == 1

    all_is_returned()


def test_a_lease_released_in_mid_inference_stays_until_triton_is_done(
    cuda, served, observer, all_is_returned
):
    client = cuda.client(served)
    lease = client.lease(LARGE)

    with cuda.triton.gate() as gate:
        client.begin_add_sub(side_by_side(lease), gate=gate)
        gate.wait_for_arrival()
        client.release(lease)
        wait_until_draining(observer)

    client.kill()
    all_is_returned()


@pytest.mark.parametrize(
    ("closing", "releases"), [("close_stream", True), ("close_stream", False), ("close", False)]
)
def test_memory_outlives_its_session_until_the_process_releases_or_exits(
    cuda, served, observer, all_is_returned, closing, releases
):
    client = cuda.client(served)
    lease = client.lease(LARGE)
    client.store(span(lease), b"still mine")

    getattr(client, closing)()
    wait_until(lambda: not served.registrations(), "Triton to let go")
    wait_until_draining(observer)
    assert client.load(span(lease, size=10)) == b"still mine"

    if releases:
        client.release(lease)
        wait_until(lambda: not observer.status().leases, "the lease to go")
    client.kill()
    all_is_returned()


@pytest.mark.parametrize("function", ["cuMemsetD8", "cuMemcpyHtoD"])
def test_a_client_killed_while_the_daemon_works_on_its_memory_returns_every_byte(
    cuda, emulation, served, observer, all_is_returned, function
):
    client = cuda.client(served)
    lease = client.lease(LARGE)

    with emulation.stalling(function, served.pid) as wait_for_stall:
        if function == "cuMemsetD8":
            client.begin("Lease", byte_size=LARGE, placement={"memory": CUDA})
        else:
            client.begin("Write", lease_id=lease.id, data=b"frame")
        wait_for_stall()
        client.kill()
        wait_until(lambda: any(session.ended for session in observer.status().sessions))
        assert cuda.used_bytes() >= LARGE

    all_is_returned()


def test_a_lease_that_timed_out_before_the_client_saw_it_is_freed(
    cuda, emulation, served, observer, all_is_returned
):
    with emulation.stalling("cuMemsetD8", served.pid) as wait_for_stall:
        observer.begin("Lease", byte_size=LARGE, placement={"memory": CUDA}, timeout_us=1_000_000)
        wait_for_stall()
        with pytest.raises(Refused, match="TIMEOUT"):
            observer.finish()

    all_is_returned()


def test_a_layout_that_does_not_fit_leaves_none_of_its_parts(cuda, observer, all_is_returned):
    too_large = {"name": "OUTPUT1", "byte_size": 1 << 46, "placement": {"memory": HOST}}

    with pytest.raises(Refused, match="OUT_OF_MEMORY"):
        observer.lease_layout("simple", tensors=[too_large])
    all_is_returned()


def test_while_triton_is_away_nothing_is_freed_and_when_it_is_back_leases_work(cuda, machine):
    with machine.upstream() as triton:
        triton.load("simple")
        daemon = cuda.daemon(triton)
        client = cuda.client(daemon)
        kept, released = client.lease(), client.lease(LARGE)
        client.store(span(kept, MIB), b"still here")

        triton.kill()
        wait_until(lambda: not client.status().upstream.ready, "Triton to be missed")
        client.release(released)
        assert client.status().memory[1].draining_bytes == LARGE

        triton.start()
        daemon.wait_for_upstream()
        wait_until(lambda: len(client.status().leases) == 1, "the released lease to go")
        client.add_sub(side_by_side(kept))
        assert client.load(span(kept, MIB, 10)) == b"still here"
        client.kill()
        daemon.stop()


def test_a_daemon_that_stops_unregisters_and_frees_nothing_under_a_client(served, stubs):
    stubs.add_sub(side_by_side(stubs.lease()))
    assert len(served.registrations()) == 1

    served.stop()
    assert not served.registrations()


def test_a_stop_does_not_wait_for_a_triton_that_is_down(cuda):
    triton = cuda.own_triton()
    daemon = cuda.daemon(triton, config={"shutdown_timeout": "10m"})
    cuda.client(daemon).lease()
    assert daemon.registrations()

    triton.kill()
    daemon.stop()
    assert "Raise shutdown_timeout" not in daemon.log()
