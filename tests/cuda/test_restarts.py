"""GPU memory goes with the daemon that allocated it."""

import signal

import pytest

from cuda.harness.client import HOST, Refused, side_by_side, span
from support import wait_until


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGUSR2], ids=lambda it: it.name)
def test_the_next_daemon_reports_gpu_leases_lost_and_keeps_host_leases(
    served, stubs, daemon_pids, ending
):
    on_gpu, on_host = stubs.lease(), stubs.lease(memory=HOST)
    stubs.add_sub(side_by_side(on_gpu))
    stubs.store(span(on_host), b"still here")
    assert len(served.registrations()) == 2

    served.end(ending)
    if ending == signal.SIGUSR2:
        assert len(served.registrations()) == 1
    served.start()
    daemon_pids.append(served.pid)

    assert stubs.resume() == [on_host.id]
    assert list(stubs.next_loss().lease_ids) == [on_gpu.id]
    with pytest.raises(Refused, match="LEASE_LOST"):
        stubs.read(span(on_gpu))
    assert stubs.read(span(on_host, size=10)) == b"still here"
    stubs.add_sub(side_by_side(on_host))
    wait_until(lambda: len(served.registrations()) == 1, "the GPU lease's registration to go")
    stubs.add_sub(side_by_side(stubs.lease()))
