"""The daemon comes and goes, and the client goes on."""

import asyncio
import concurrent.futures
import os
import signal

import numpy as np
import pytest

from python_client.helpers import MIB, four, held, is_mapped, refused, session_of, step
from support import DEADLINE, wait_until
from tensorlease import aio


@pytest.fixture
def client(connect):
    return connect(name="test", reconnect_wait=DEADLINE)


@pytest.fixture
def threads(client):
    with concurrent.futures.ThreadPoolExecutor() as executor:
        yield executor
        client.close()


def wait_until_held(client, count):
    held_calls = client._state.session().connection._held
    wait_until(lambda: len(list(held_calls)) >= count, "calls to be held")


def wait_until_missed(client):
    connection = client._state.session().connection
    wait_until(lambda: connection.away_since, "the client to miss the daemon")


def total(track, value):
    return track.infer(step(value))["OUTPUT0"].item()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGUSR2])
def test_an_idle_client_resumes_with_all_that_it_had(client, daemon, model, how):
    slow, track = model("slow"), model("running_sums").sequence()
    io, ring, session = slow.lease(), slow.ring(1), client.session_id
    view, output = io["INPUT0"], io.infer(four(1))["OUTPUT0"]
    assert total(track, 5) == 5
    daemon.restart(how)
    wait_until(lambda: not daemon.status()["sessions"][0].get("awaiting_resume"), "the resuming")

    view[:] = 2
    io.infer()
    assert output.tolist() == [2] * 4
    assert ring.acquire().infer(four(3))["OUTPUT0"].tolist() == [3] * 4
    assert (total(track, 6), client.session_id) == (11, session)


def test_resuming_settles_the_account_of_leases(client, daemon):
    kept, released, missing, pooled, forgotten = (client.lease(MIB) for _ in range(5))
    view = missing.array()
    view[:] = 7
    del client._state.session().cache._regions[forgotten.id]  # As if its reply had been lost.
    daemon.kill()
    released.release()
    client.trim()
    pooled.release()
    os.unlink(missing.path)
    os.unlink(pooled.path)
    daemon.start()
    wait_until(lambda: [each.id for each in client.leases()] == [kept.id], "the rest to go")
    with refused("LEASE_LOST"):
        missing.read()
    assert (view == 7).all()
    assert client.lease(MIB).id > forgotten.id


@pytest.mark.parametrize("way", ["blocking", "future"])
def test_a_call_in_flight_fails_and_its_lease_waits(client, daemon, model, threads, triton, way):
    io, gate = model("slow").lease(), triton.gate()
    if way == "blocking":
        call = threads.submit(io.infer, four(1), parameters=gate.parameters)
    else:
        call = io.submit(four(1), parameters=gate.parameters)
    gate.wait_for_arrival()
    daemon.kill()
    error = call.exception(DEADLINE)
    assert (error.reason, error.outcome) == ("DAEMON_UNAVAILABLE", "UNKNOWN")
    daemon.start()
    assert session_of(client)
    with refused("TIMEOUT", "earlier request"):
        io.infer(four(2), timeout=0.05)
    gate.open()
    assert io.infer(four(3))["OUTPUT0"].tolist() == [3] * 4
    assert [each["inputs"]["INPUT0"][0] for each in triton.journal("slow")] == [1, 3]


def test_calls_made_meanwhile_are_sent_in_order_unless_cancelled(client, daemon, model, threads):
    slow, sums = model("slow"), model("running_sums")
    track, leases = sums.sequence(), [sums.lease() for _ in range(3)]
    assert total(track, 1) == 1
    daemon.hand_over()
    for io, value in zip(leases, (10, 100, 1000), strict=True):
        io["INPUT0"] = [value]
    first, second, cancelled = map(track.submit, leases)
    blocking = threads.submit(slow.infer, four(1))
    wait_until_held(client, 4)
    assert cancelled.cancel()
    daemon.start()
    assert [each.result(DEADLINE)["OUTPUT0"].item() for each in (first, second)] == [11, 111]
    assert blocking.result(DEADLINE)["OUTPUT0"].tolist() == [1] * 4
    leases[2].settle(DEADLINE)
    with refused("SEQUENCE_STEP_MISSED", "cancelled"):
        total(track, 1)


def test_calls_that_a_leaving_daemon_turns_away_go_to_the_next(
    client, daemon, model, threads, triton
):
    slow, gate = model("slow"), triton.gate()
    running = slow.submit(four(1), parameters=gate.parameters)
    gate.wait_for_arrival()
    daemon.send_signal(signal.SIGTERM)
    wait_until(lambda: daemon.run("status").returncode == 2, "the daemon to stop listening")
    blocking = threads.submit(slow.infer, four(2), timeout=DEADLINE)
    wait_until_held(client, 1)
    gate.open()
    assert daemon.wait() == 0
    daemon.start()
    answers = [call.result(DEADLINE)["OUTPUT0"][0] for call in (running, blocking)]
    assert (answers, len(triton.journal("slow"))) == ([1, 2], 2)


def test_steps_in_flight_across_a_hand_over_each_run_once(daemon, model, threads):
    with model("running_sums").sequence() as track:
        futures = [track.submit(step(1)) for _ in range(20)]
        restart = threads.submit(daemon.restart, signal.SIGUSR2)
        while not restart.done():
            futures.append(track.submit(step(1)))
            concurrent.futures.wait(futures[-3:-2], timeout=0.01)
        restart.result()
    sums = [each.result(0)["OUTPUT0"].item() for each in futures]
    assert sums == list(range(1, len(futures) + 1))


def test_a_request_that_the_daemon_never_read_goes_to_the_next(client, daemon, model):
    io = model("slow").lease()
    daemon.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, daemon.pid, os.WSTOPPED)
    future = io.submit(four(1))
    daemon.kill()
    daemon.start()
    assert future.result(DEADLINE)["OUTPUT0"].tolist() == [1] * 4


@pytest.mark.parametrize("reconnect_wait", [0, 0.05])
def test_no_call_waits_for_ever(connect, daemon, model, triton, reconnect_wait):
    patient, hasty = model("slow").lease(), connect(reconnect_wait=reconnect_wait)
    slow, gate = hasty.model("slow"), triton.gate()
    io, busy = slow.lease(), slow.lease()
    view = io.infer(four(1))["OUTPUT0"]
    future = busy.submit(parameters=gate.parameters)
    gate.wait_for_arrival()
    daemon.kill()
    assert future.exception(DEADLINE).outcome == "UNKNOWN"
    for call in (io.infer, busy.settle, hasty.ready, slow.lease, lambda: slow.infer(four(3))):
        with refused("DAEMON_UNAVAILABLE", daemon.socket) as caught:
            call()
        assert (caught.value.outcome, caught.value.retryable) == ("NOT_RUN", True)
    with refused("TIMEOUT", "went away") as caught:
        patient.infer(timeout=0.05)
    assert (caught.value.outcome, view.tolist()) == ("NOT_RUN", [1] * 4)
    gate.open()
    daemon.start()
    assert patient.infer(four(4))["OUTPUT0"].tolist() == [4] * 4


def test_after_a_stop_and_start_the_client_has_a_new_session(client, daemon, model, threads):
    slow, identity, sums = model("slow"), model("identity_int32"), model("running_sums")
    raw, io = client.lease(MIB), slow.lease()
    track, unstarted, view = sums.sequence(), sums.sequence(), raw.array(np.int32, 1000)
    view[:] = 7
    total(track, 1)
    identity.infer({"INPUT0": view.copy()})
    daemon.stop()
    wait_until_missed(client)
    waiting = [threads.submit(client.lease, MIB), threads.submit(slow.infer, four(1))]
    doomed = io.submit()
    wait_until_held(client, 3)
    daemon.start()

    fresh, result = (call.result(DEADLINE) for call in waiting)
    assert result["OUTPUT0"].tolist() == [1] * 4
    assert doomed.exception(DEADLINE).reason == "LEASE_LOST"
    for use in (raw.read, io.infer):
        with refused("LEASE_LOST", "stopped and started"):
            use()
    with refused("SEQUENCE_LOST"):
        total(track, 2)
    assert total(unstarted, 2) == 2

    # The new session has a lease with the id of the old one.
    assert fresh.id == raw.id
    assert (identity.infer({"INPUT0": view})["OUTPUT0"] == 7).all()
    raw.release()
    del view
    assert held(client) == [fresh.id]
    assert not is_mapped(raw.path)


def test_a_client_under_gevent_resumes(daemon, spawn, triton):
    triton.load("slow")
    script = """if True:
        from gevent import monkey; monkey.patch_all()
        import tensorlease
        io = tensorlease.connect(reconnect_wait=60).model("slow").lease()
        io["INPUT0"] = [1, 2, 3, 4]
        input("leased\\n")
        print(io.infer()["OUTPUT0"].tolist())
    """
    app = spawn("-c", script)
    assert app.stdout.readline() == "leased\n"
    daemon.restart()
    assert app.communicate("\n", DEADLINE)[0] == "[1, 2, 3, 4]\n"


def test_tasks_wait_out_a_restart_without_a_thread_each(daemon, triton, monkeypatch):
    thread = concurrent.futures.ThreadPoolExecutor(1)
    monkeypatch.setattr(aio._bridge, "_threads", lambda *_: thread)

    async def main():
        async with aio.connect(daemon.socket, reconnect_wait=DEADLINE) as client:
            slow = await client.model("slow")
            io = await slow.lease(wait=1)
            daemon.hand_over()
            wait_until_missed(client._blocking)
            calls = asyncio.gather(io.infer(four(0)), *(slow.infer(four(n)) for n in (1, 2, 3)))
            with refused("TIMEOUT"):
                await slow.infer(four(9), timeout=0.05)
            await asyncio.to_thread(daemon.start)
            assert [each["OUTPUT0"][0] for each in await calls] == [0, 1, 2, 3]

    triton.load("slow")
    asyncio.run(main())


def test_a_lease_that_was_not_mapped_in_time_to_be_kept_is_replaced(client, daemon, monkeypatch):
    cache, granted = client._state.session().cache, []

    def add_after_a_restart(region, add=cache._add):
        granted.append(region.id)
        if len(granted) == 1:
            daemon.restart(signal.SIGKILL)
            client.status()
        return add(region)

    monkeypatch.setattr(cache, "_add", add_after_a_restart)
    lease = client.lease(MIB)
    assert held(client) == [lease.id] == granted[1:]
