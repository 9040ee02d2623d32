"""The asyncio client."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import itertools
import signal

import numpy as np
import pytest

import tensorlease
from conformance.test_promises import stopped
from python_client.helpers import four, ints, refused, step
from support import DEADLINE
from support.repository import identity_config
from tensorlease import aio


def test_hundreds_of_tasks_get_their_own_answers(run):
    async def test(_, identity):
        sent = [ints(1 + 37 * (task % 50), task) for task in range(200)]
        results = await asyncio.gather(*(identity.infer({"INPUT0": each}) for each in sent))
        for result, expected in zip(results, sent, strict=True):
            np.testing.assert_array_equal(result["OUTPUT0"], expected)
        with refused("TENSOR_MISMATCH", "1.5"):
            await identity.infer({"INPUT0": [1.5]})

    run(test, "identity_int32")


def test_the_loop_runs_on_while_the_daemon_is_frozen(run, daemon):
    async def test(client, echo):
        daemon.send_signal(signal.SIGSTOP)
        try:
            calls = [echo.infer({"INPUT0": ints(9000)}), client.lease(10), client.ready()]
            tasks = [asyncio.ensure_future(call) for call in calls]
            done, _ = await asyncio.wait(tasks, timeout=0.05)
            assert not done
        finally:
            daemon.send_signal(signal.SIGCONT)
        result, lease, ready = await asyncio.gather(*tasks)
        assert (result["OUTPUT0"].size, lease.array().size, ready) == (9000, 10, True)

    run(test, "echo")


def test_a_cancelled_task_leaves_its_lease_pinned_until_it_settles(run, triton):
    async def test(client, slow):
        async with slow.lease() as io, client.lease(16) as raw:
            gate = triton.gate()
            io["INPUT0"][:] = 1
            out = {"OUTPUT0": raw.array(np.int32)}
            calls = [
                io.infer(parameters=gate.parameters),
                slow.infer(four(3), out=out, parameters=gate.parameters),
            ]
            tasks = [asyncio.create_task(call) for call in calls]
            await asyncio.to_thread(gate.wait_for_arrival, 2)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert (io["INPUT0"].tolist(), raw.read()) == ([1] * 4, bytes(16))
            with refused("SLICE_BUSY", "settle()"):
                io.handle("INPUT0")
            with refused("TIMEOUT"):
                await io.infer(timeout=0.01)
            gate.open()
            assert (await io.infer(four(2)))["OUTPUT0"].tolist() == [2] * 4
            await raw.settle()
            assert raw.read() == bytes(16)

    run(test, "slow")


def test_a_ring_is_shared_by_many_tasks(run):
    async def test(_, slow):
        async def frame(number):
            async with ring.acquire(DEADLINE) as slot:
                slot["INPUT0"][:] = number
                return int((await slot.infer())["OUTPUT0"][0])

        async with slow.ring(2) as ring:
            assert await asyncio.gather(*map(frame, range(30))) == list(range(30))
            taken = [await ring.acquire(), await ring.acquire()]
            with refused("TIMEOUT", "slot"):
                await ring.acquire(0.01)
            taken.pop().release()
            assert await frame(7) == 7

    run(test, "slow")


def test_steps_run_in_the_order_that_they_start(run):
    async def test(_, one_slot):
        async with one_slot.sequence() as total, one_slot.lease() as io:
            io["INPUT0"] = [100]
            results = await asyncio.gather(*map(total.infer, [*map(step, range(20)), io]))
        expected = list(itertools.accumulate([*range(20), 100]))
        assert [result["OUTPUT0"].item() for result in results] == expected
        parts = one_slot.sequence().stream(step(1), end=True, timeout=DEADLINE)
        assert [part["OUTPUT0"].item() async for part in parts] == [1]

    run(test, "running_sum")


def test_streams_end_fail_and_stop(run, triton, wait_until):
    async def test(_, repeat):
        indices = [part["INDEX"].item() async for part in repeat.stream({"COUNT": [100]})]
        assert indices == list(range(100))
        with refused("MODEL_FAILED"):
            await anext(repeat.stream({"COUNT": [1], "FAIL_AT": [0]}))
        async with repeat.stream({"COUNT": [-1]}) as endless:
            await anext(endless)
        await asyncio.to_thread(
            wait_until, lambda: triton.journal("repeat")[-1]["event"] == "cancelled"
        )

    run(test, "repeat")


def test_giving_up_on_one_response_loses_none(run, triton):
    async def test(_, repeat):
        gate = triton.gate()
        parts = repeat.stream({"COUNT": [3]}, parameters=gate.parameters)
        for _ in range(5):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(anext(parts), 0.0001)
        gate.open()
        assert [part["INDEX"].item() async for part in parts] == [0, 1, 2]
        assert gate.arrivals == 1

    run(test, "repeat")


def test_a_reloaded_model_is_noticed(run, triton):
    async def test(client, changing):
        await changing.infer({"INPUT0": ints(1000)})
        triton.add_model("python_changing", identity_config("INT64", [1000]))
        assert (await changing.infer({"INPUT0": ints(1000)}))["OUTPUT0"].dtype == np.int64
        assert (await changing.describe()).inputs["INPUT0"].datatype == "INT64"
        assert "python_changing" in [entry.name for entry in await client.models()]

    run(test, triton.add_model("python_changing", identity_config("INT32", [1000])))


@pytest.mark.parametrize("name", [name for name in aio.__all__ if name != "connect"])
def test_each_class_mirrors_the_blocking_one(name):
    def methods(cls):
        return {
            method: list(inspect.signature(function).parameters)
            for method, function in inspect.getmembers(cls, inspect.isfunction)
            if not method.startswith("_") and method != "submit"
        }

    assert methods(getattr(aio, name)) == methods(getattr(tensorlease, name))


def test_a_task_cancelled_before_its_request_went_never_sends_it(run, daemon, monkeypatch):
    thread = concurrent.futures.ThreadPoolExecutor(1)
    monkeypatch.setattr(aio._bridge, "_threads", lambda *_: thread)

    async def test(client, echo):
        raw = await client.lease(36_000)
        out = {"OUTPUT0": raw.array(np.int32)}
        await echo.describe()
        with stopped(daemon):
            with pytest.raises(asyncio.TimeoutError):  # Its thread is waiting for a lease.
                await asyncio.wait_for(echo.infer({"INPUT0": ints(9000)}, out=out), 0.1)
            await raw.settle()
        await asyncio.get_running_loop().run_in_executor(thread, int)  # That thread has finished.
        assert (await client.status()).counters.http_requests == 0
        await raw.settle()
        assert raw.read() == bytes(36_000)

    run(test, "echo")


def test_nothing_waits_for_the_loops_executor(run):
    """Its one thread is the application's, and waits for the loop."""

    async def test(client, one_slot):
        async def hand_the_slot_on():
            first, second = one_slot.sequence(), one_slot.sequence()
            await first.infer(step(1))
            waiting = asyncio.create_task(second.infer(step(5)))
            closing = asyncio.create_task(second.close())
            assert await client.ready()
            await first.close()
            await closing
            return (await waiting)["OUTPUT0"].item()

        loop = asyncio.get_running_loop()
        loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
        answer = await asyncio.to_thread(
            lambda: asyncio.run_coroutine_threadsafe(hand_the_slot_on(), loop).result(DEADLINE)
        )
        assert answer == 5

    run(test, "running_sum")


def test_a_warm_request_or_lease_takes_no_thread(run, monkeypatch):
    # Otherwise a lease needs a thread once a second, to ask whether its model has changed.
    monkeypatch.setattr("tensorlease._model_handle._PLAN_LIFE_SECONDS", DEADLINE)

    async def test(client, echo):
        async def use_everything():
            (await client.lease(100_000)).release()
            async with echo.lease(shapes={"INPUT0": [9000]}) as io:
                results = [await io.infer(large), await echo.infer(large)]
                assert [each["OUTPUT0"][-1] for each in results] == [8999] * 2

        large = {"INPUT0": ints(9000)}
        for _ in range(3):
            await use_everything()
        with monkeypatch.context() as patched:
            patched.setattr(aio._bridge, "_threads", None)
            await use_everything()

    run(test, "echo")


def test_a_lease_is_idle_by_the_time_that_its_future_is_done(client, model, triton):
    slow, pooled = model("strings"), concurrent.futures.Future()
    with triton.gate() as gate:
        future = slow.submit({"INPUT0": ["x" * 9000]}, parameters=gate.parameters)
        # A callback runs on the client's thread, before any waiting task can.
        future.add_done_callback(lambda _: pooled.set_result(client.leases()[0].pooled))
    assert pooled.result(DEADLINE)


def test_out_waits_on_the_loop_for_a_request_that_was_abandoned(run, triton):
    async def test(client, slow):
        out = {"OUTPUT0": (await client.lease(16)).array(np.int32)}
        with triton.gate() as gate:
            task = asyncio.create_task(slow.infer(four(1), out=out, parameters=gate.parameters))
            await asyncio.to_thread(gate.wait_for_arrival)
            task.cancel()
            await asyncio.wait([task])
            with refused("TIMEOUT", "50ms", "earlier request"):
                await slow.infer(four(2), out=out, timeout=0.05)
        await slow.infer(four(3), out=out)
        assert out["OUTPUT0"].tolist() == [3] * 4

    run(test, "slow")
