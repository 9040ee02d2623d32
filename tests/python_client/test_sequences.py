"""Sequences and streams."""

import concurrent.futures
import itertools

import pytest

from python_client.helpers import refused, step
from support import DEADLINE


def answer(result):
    return result["OUTPUT0"].item()


def flags(triton, name):
    return [(entry["start"], entry["end"]) for entry in triton.journal(name)]


def test_pipelined_steps_run_in_order(model):
    with model("running_sums").sequence() as total:
        futures = [total.submit(step(number)) for number in range(50)]
        last = total.infer(step(1000), end=True)
    expected = list(itertools.accumulate([*range(50), 1000]))
    assert [answer(each.result(DEADLINE)) for each in futures] + [answer(last)] == expected


def test_bad_ids_are_refused_at_once(model):
    bad_ids = [{"id": each} for each in (0, 2**64, 1.5, "\udc80")]
    for bad in (*bad_ids, {"shared": True}, {"start": False}):
        with refused("INVALID_REQUEST"):
            model("adds_id").sequence(**bad)


def test_an_id_may_have_64_bits(model):
    assert answer(model("running_sum").sequence(id=2**64 - 1).infer(step(3), end=True)) == 3


@pytest.mark.parametrize("how", ["with", "exception", "dropped"])
def test_a_sequence_left_open_is_ended(model, triton, how):
    one_slot = model("running_sum")
    left = one_slot.sequence()
    left.infer(step(5))
    if how == "dropped":
        del left
    else:
        left.__exit__(None if how == "with" else KeyError, None, None)
    assert answer(one_slot.sequence().infer(step(1), end=True, timeout=DEADLINE)) == 1
    assert flags(triton, "running_sum") == [(True, False), (False, True), (True, True)]


def test_end_ends_a_shared_sequence_without_a_step_of_its_own(model, triton):
    sums = model("running_sums")
    with sums.sequence(id=77, shared=True) as visit:
        visit.infer(step(1))
    sums.sequence(id=77, shared=True, start=False).end()
    assert flags(triton, "running_sums") == [(True, False), (False, True)]
    with refused("SEQUENCE_NOT_STARTED"):
        sums.sequence(id=77, shared=True, start=False).infer(step(1))


@pytest.mark.parametrize("how", ["close", "drop", "timeout"])
def test_giving_a_stream_up_stops_the_model(model, triton, wait_until, how):
    repeat = model("repeat")

    def times_out_in_the_model():
        with refused("TIMEOUT"):
            list(repeat.stream({"COUNT": [-1]}, timeout=0.5))
        return any(entry["event"] == "request" for entry in triton.journal("repeat"))

    if how == "timeout":
        wait_until(times_out_in_the_model, "a stream to begin before its timeout")
    else:
        parts = repeat.stream({"COUNT": [-1]})
        next(parts)
        if how == "close":
            parts.close()
            assert list(parts) == []
        del parts
    wait_until(lambda: triton.journal("repeat")[-1]["event"] == "cancelled", "the model to stop")


def test_a_stalled_reader_buffers_little_and_holds_up_nothing(model, triton, wait_until):
    stalled = model("repeat").stream({"COUNT": [200]})
    wait_until(lambda: any(entry["event"] == "finished" for entry in triton.journal("repeat")))
    assert answer(model("echo").submit(step(7)).result(DEADLINE)) == 7
    assert len(stalled._events._items) <= 32
    assert len(list(stalled)) == 200


def test_every_reader_of_a_stream_learns_of_its_end(model, triton, wait_until):
    gate = triton.gate()
    stream = model("repeat").stream({"COUNT": [1]}, parameters=gate.parameters)
    with concurrent.futures.ThreadPoolExecutor() as threads, stream:
        readers = [threads.submit(list, stream) for _ in range(2)]
        wait_until(lambda: len(stream._events._takers) == 2, "both to wait")
        gate.open()
        assert sum(len(reader.result(DEADLINE)) for reader in readers) == 1


def test_a_step_may_be_a_stream(model):
    with model("running_sums").sequence() as total:
        assert [answer(part) for part in total.stream(step(2))] == [2]
        assert [answer(part) for part in total.stream(step(3), end=True)] == [5]
