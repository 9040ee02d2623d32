"""A step that did not run fails those after it, and none that was given up holds up the end."""

import asyncio
import concurrent.futures

import pytest

from conformance.test_promises import promptly, stopped
from python_client.helpers import refused, step
from support import DEADLINE

REFUSED_BY_THE_DAEMON = {"parameters": {"priority": 1}}


def answer(result):
    return result["OUTPUT0"].item()


def inputs_seen(triton, name):
    return [(each["inputs"]["INPUT0"][0], each["end"]) for each in triton.journal(name)]


def test_steps_that_were_sent_behind_a_refused_one_do_not_run(daemon, model, triton, wait_until):
    with model("running_sums").sequence() as track:
        track.infer(step(1))
        with stopped(daemon):
            good, bad = track.submit(step(2)), track.submit(step(3), **REFUSED_BY_THE_DAEMON)
            later = [track.submit(step(4)), track.submit(step(5))]
        assert (answer(good.result(DEADLINE)), bad.exception().reason) == (3, "INVALID_REQUEST")
        for each in (*later, track.submit(step(6))):
            error = each.exception(DEADLINE)
            assert (error.reason, error.outcome) == ("SEQUENCE_STEP_MISSED", "NOT_RUN")
    wait_until(lambda: triton.journal("running_sums")[-1]["end"], "its end")
    assert inputs_seen(triton, "running_sums") == [(1, False), (2, False), (0, True)]


@pytest.mark.parametrize("way", ["submit", "stream", "end"])
def test_no_step_is_taken_after_one_that_is_known_not_to_have_run(model, triton, wait_until, way):
    with model("running_sums").sequence() as track:
        track.infer(step(1))
        with refused("INVALID_REQUEST"):
            if way == "stream":
                list(track.stream(step(2), **REFUSED_BY_THE_DAEMON))
            track.submit(step(2), end=way == "end", **REFUSED_BY_THE_DAEMON).result(DEADLINE)
        with refused("SEQUENCE_STEP_MISSED", "priority"):
            track.infer(step(3), end=True)
    wait_until(lambda: inputs_seen(triton, "running_sums") == [(1, False), (0, True)], "its end")


def test_a_step_that_timed_out_behind_another_threads_fails_the_next(model, triton):
    track = model("running_sums").sequence()
    with concurrent.futures.ThreadPoolExecutor() as threads, triton.gate() as gate:
        first = threads.submit(track.infer, step(1), parameters=gate.parameters)
        gate.wait_for_arrival()
        with promptly(), refused("TIMEOUT", "earlier step"):
            track.infer(step(2), timeout=0.05)
    assert answer(first.result()) == 1
    with refused("SEQUENCE_STEP_MISSED"):
        track.infer(step(3))


@pytest.mark.parametrize("bad", [{"INPUT0": [1, 1]}, step(1)], ids=["library", "daemon"])
def test_a_task_may_try_a_step_again_unless_others_were_behind_it(run, bad):
    async def test(_, sums):
        async with sums.sequence() as track:
            await track.infer(step(1))
            with pytest.raises(ValueError):
                await track.infer(bad, **REFUSED_BY_THE_DAEMON)
            assert answer(await track.infer(step(1))) == 2
            steps = [track.infer(bad, **REFUSED_BY_THE_DAEMON), track.infer(step(1))]
            first, second = await asyncio.gather(*steps, return_exceptions=True)
            assert (first.outcome, second.reason) == ("NOT_RUN", "SEQUENCE_STEP_MISSED")

    run(test, "running_sums")


@pytest.mark.parametrize("how", ["timeout", "future", "cancel"])
def test_leaving_does_not_wait_for_a_start_that_was_given_up(model, how):
    one_slot = model("running_sum")
    holder = one_slot.sequence()
    holder.infer(step(1))
    with promptly(), one_slot.sequence(id=7) as waiter:
        if how == "timeout":
            with refused("TIMEOUT"):
                waiter.infer(step(10), timeout=0.2)
        elif how == "future":
            waiter.submit(step(10), timeout=0.2)
        else:
            assert waiter.submit(step(10)).cancel()
    again = one_slot.sequence(id=7).submit(step(5), end=True)
    holder.close()
    assert answer(again.result(DEADLINE)) == 5


@pytest.mark.parametrize("how", ["timeout", "cancel"])
def test_a_task_leaves_at_once_after_a_start_that_was_given_up(run, how):
    async def test(_, one_slot):
        async with one_slot.sequence() as holder:
            await holder.infer(step(1))
            with promptly():
                async with one_slot.sequence() as waiter:
                    with pytest.raises((TimeoutError, asyncio.TimeoutError)):
                        if how == "timeout":
                            await waiter.infer(step(10), timeout=0.2)
                        await asyncio.wait_for(waiter.infer(step(10)), 0.2)
        assert answer(await one_slot.sequence().infer(step(5), end=True, timeout=DEADLINE)) == 5

    run(test, "running_sum")
