"""A lease that does not fit has pools trimmed, and may wait its turn."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorlease
from api.client import KIB, MIB, SECOND_US, refused
from api.routes import lane_only
from support import wait_until

# Longer than any test, so a test that ends was not kept waiting for it.
FOREVER_US = 3600 * SECOND_US


@pytest.fixture
def daemon_config():
    small = {"memory": "1MiB", "leases": 2}
    return {"limits": {"total": {"memory": "4MiB"}, "sessions": {"small": small}}}


def waiting(client):
    return client.status().memory[0].waiting


def start_waiting(client, byte_size):
    before = waiting(client)
    call = client.start("Lease", byte_size=byte_size, wait_us=FOREVER_US)
    wait_until(lambda: waiting(client) > before, "the lease to wait")
    return call


def granted(client, call):
    return client.map(call.result().leases[0])


def test_pools_are_trimmed_before_anyone_is_refused(client, other, daemon):
    pooled = other.lease(4 * MIB)
    call = start_waiting(client, MIB)
    assert re.search(r"\nhost +4 MiB +4 MiB +0 +1 +0\n", daemon.run("status").stdout)
    assert next(other.events).HasField("trim")
    other.release(pooled)
    client.assert_works(granted(client, call))
    assert (waiting(client), client.status().memory[0].refused) == (0, 0)


@lane_only
@pytest.mark.parametrize(("wait_us", "least_seconds"), [(0, 0.25), (1, 0.25), (500_000, 0.5)])
def test_a_lease_is_refused_once_its_wait_is_over(client, other, wait_us, least_seconds):
    other.lease(3 * MIB)
    began = time.monotonic()
    with refused("OUT_OF_MEMORY", "2 MiB", "3 MiB", "4 MiB", "limits.total.memory"):
        client.call("Lease", byte_size=2 * MIB, wait_us=wait_us)
    # The daemon's clock counts whole milliseconds.
    assert time.monotonic() - began >= least_seconds - 0.01
    assert next(other.events).HasField("trim")
    assert (waiting(client), client.status().memory[0].refused) == (0, 1)


@lane_only
def test_a_lease_that_could_never_fit_does_not_wait(client):
    with refused("OUT_OF_MEMORY", "limits.total.memory"):
        client.call("Lease", byte_size=4 * MIB + 1, wait_us=FOREVER_US)


@pytest.mark.parametrize("large_size", [2 * MIB, 4 * MIB])
def test_a_small_lease_that_fits_is_not_refused_for_a_large_one(client, other, daemon, large_size):
    held = other.lease(2 * MIB + 200 * KIB)
    large = start_waiting(client, large_size)
    with tensorlease.connect(socket=daemon.socket) as third:
        values = np.arange(2 * KIB, dtype=np.int32)
        assert (third.model("echo").infer({"INPUT0": values})["OUTPUT0"] == values).all()
    other.release(held)
    client.assert_works(granted(client, large))


def test_later_leases_pass_only_while_they_leave_room_for_the_first(client, other, connect, daemon):
    holder = connect(daemon)
    held = holder.lease(2 * MIB)
    large = start_waiting(client, 3 * MIB)
    passed = other.lease(MIB)
    with refused("OUT_OF_MEMORY", "kept for an earlier lease"):
        other.lease(MIB)
    other.release(passed)
    wait_until(lambda: not other.lease_status(passed))
    other.lease(MIB)
    behind = start_waiting(other, MIB)

    holder.release(held)
    whole = granted(client, large)
    assert waiting(holder) == 1
    client.release(whole)
    other.assert_works(granted(other, behind))


@lane_only
def test_a_stream_of_small_leases_neither_fails_nor_starves_a_large_one(client, connect, daemon):
    held = client.lease(MIB)
    large = start_waiting(client, 4 * MIB)
    done = threading.Event()
    passed = []

    def churn(small):
        while not done.is_set():
            (info,) = small.call("Lease", byte_size=4 * KIB, wait_us=FOREVER_US).leases
            passed.append(info.id)
            # So that at any instant several are held.
            time.sleep(0.02)
            small.call("Release", lease_id=info.id)

    with ThreadPoolExecutor(12) as threads:
        streams = [threads.submit(churn, connect(daemon)) for _ in range(12)]
        try:
            wait_until(lambda: len(passed) > 30, "small leases to pass")
            client.release(held)
            whole = granted(client, large)
            done.set()
            client.release(whole)
        finally:
            done.set()
            large.cancel()
    for stream in streams:
        stream.result()


@lane_only
def test_a_small_lease_is_not_refused_behind_one_that_passed_and_stays(client, other):
    held = client.lease(MIB)
    start_waiting(client, 4 * MIB)
    other.lease()
    client.release(held)
    wait_until(lambda: not client.lease_status(held))
    other.assert_works()


@pytest.mark.parametrize("how", ["cancelled", "session ended", "disconnected"])
def test_a_waiter_that_leaves_lets_the_next_one_through(client, other, connect, daemon, how):
    client.lease(MIB)
    leaver = connect(daemon)
    large = start_waiting(leaver, 4 * MIB)
    small = start_waiting(other, MIB)
    if how == "disconnected":
        leaver.close()
    else:
        (large if how == "cancelled" else leaver.events).cancel()
        with refused("CANCELLED"):
            large.result()
    other.assert_works(granted(other, small))
    assert (waiting(client), len(daemon.files())) == (0, 2)


@lane_only
def test_a_timeout_cuts_a_wait_short(client):
    client.lease(4 * MIB)
    with refused("TIMEOUT"):
        client.call("Lease", byte_size=1, wait_us=FOREVER_US, timeout_us=20_000)
    wait_until(lambda: waiting(client) == 0)


@lane_only
@pytest.mark.parametrize("sizes", [[MIB], [4 * KIB, 4 * KIB]], ids=["memory", "leases"])
def test_a_session_that_waits_for_its_own_quota_holds_up_no_other(client, connect, daemon, sizes):
    small = connect(daemon, "small")
    held = [small.lease(size) for size in sizes]
    call = start_waiting(small, 4 * KIB)
    assert next(small.events).HasField("trim")
    client.assert_works()
    small.release(held[0])
    small.assert_works(granted(small, call))


@lane_only
def test_the_death_of_a_holder_makes_room(client, other):
    other.lease(4 * MIB)
    call = start_waiting(client, 4 * MIB)
    other.close()
    client.assert_works(granted(client, call))


@lane_only
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_waiter_is_told_when_the_daemon_stops(connect, daemon, number):
    client = connect(daemon)
    client.lease(4 * MIB)
    call = start_waiting(client, MIB)
    daemon.send_signal(number)
    with refused("SHUTTING_DOWN"):
        call.result()
    assert daemon.wait() == 0
