"""Sequences and streams."""

import concurrent.futures
import itertools

import numpy as np
import pytest

from python_client.helpers import refused, step
from support import DEADLINE


def answer(result):
    return result["OUTPUT0"].item()


def flags(triton, name):
    return [(entry["start"], entry["end"]) for entry in triton.journal(name)]


def test_sequences_keep_their_own_state_with_arrays_or_leases(model):
    sums = model("running_sums")
    with sums.sequence() as one, sums.sequence() as other, sums.lease() as io:
        io["INPUT0"][:] = 10
        assert [answer(one.infer(step(1))), answer(other.infer(io))] == [1, 10]
        assert [answer(one.infer(io)), answer(other.infer(step(2), end=True))] == [11, 12]
        with refused("SEQUENCE_NOT_STARTED", "ended"):
            other.infer(step(1))
        with refused("INVALID_REQUEST", "lease", "model"):
            one.infer(model("slow").lease())


def test_pipelined_steps_run_in_order(model):
    with model("running_sums").sequence() as total:
        futures = [total.submit(step(number)) for number in range(50)]
        last = total.infer(step(1000), end=True)
    expected = list(itertools.accumulate([*range(50), 1000]))
    assert [answer(each.result(DEADLINE)) for each in futures] + [answer(last)] == expected


def test_the_callers_id_reaches_the_model_and_the_first_step_may_be_the_last(model):
    assert answer(model("adds_id").sequence(id=700).infer(step(1), end=True)) == 701
    assert answer(model("adds_text_id").sequence(id="four").infer(step(1), end=True)) == 5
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


def test_clients_take_turns_at_a_shared_sequence(connect, triton):
    triton.load("running_sums")
    for turn, expected in enumerate((1, 2, 3)):
        with connect() as worker:
            sums = worker.model("running_sums")
            with sums.sequence(id=77, shared=True, start=turn == 0) as visit:
                assert answer(visit.infer(step(1))) == expected
    sums = connect().model("running_sums")
    sums.sequence(id=77, shared=True, start=False).end()
    assert flags(triton, "running_sums") == [(True, False), *[(False, False)] * 2, (False, True)]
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


def test_each_kind_of_model_says_how_to_run_it(model):
    with refused("MODEL_DECOUPLED"):
        model("repeat").infer({"COUNT": [1]})
    large = np.arange(100_000, dtype=np.int32)
    (only,) = model("echo").stream({"INPUT0": large})
    np.testing.assert_array_equal(only["OUTPUT0"], large)
    with model("running_sums").sequence() as total:
        assert [answer(part) for part in total.stream(step(2))] == [2]
        assert [answer(part) for part in total.stream(step(3), end=True)] == [5]
