"""Stateful and decoupled models."""

import itertools

import numpy as np
import pytest

from conformance.driver import Failure, refused
from conformance.tensors import ints, same
from support import wait_until

ENDLESS = {"COUNT": ints(-1)}


def indices(parts):
    return [part["INDEX"].item() for part in parts]


def events(triton):
    return [entry["event"] for entry in triton.journal("repeat")]


def test_sequences_keep_their_own_state(load):
    model = load("running_sums")
    ones, tens = model.make("sequence"), model.make("sequence")
    assert [(ones.step(1), tens.step(10)) for _ in range(3)] == [(1, 10), (2, 20), (3, 30)]
    assert ones.step(1, end=True) == 4
    assert tens.step(10) == 40


def test_a_sequence_has_the_callers_id_and_one_end(load, triton, client, daemon):
    sequence = load("running_sums").make("sequence", sequence_id=42)
    sequence.step(1)
    sequence.step(2, end=True)
    with pytest.raises(Failure):
        sequence.step(3)
    sequence.close()
    client.close()
    daemon.wait_until_empty()
    steps = [(s["sequence"], s["start"], s["end"]) for s in triton.journal("running_sums")]
    assert steps == [(42, True, False), (42, False, True)]


def test_closing_a_sequence_ends_it(load, triton):
    sequence = load("running_sums").make("sequence")
    sequence.step(1)
    sequence.close()
    wait_until(lambda: triton.journal("running_sums")[-1]["end"], "the sequence to be ended")
    with pytest.raises(Failure):
        sequence.step(1)
    sequence.close()


def test_a_stream_gives_every_part_in_order(load):
    model = load("repeat")
    for count in (0, 1, 100):
        assert indices(model.make("stream", inputs={"COUNT": ints(count)}).parts()) == [
            *range(count)
        ]


def test_a_part_may_be_larger_than_grpcs_usual_limit(load):
    size = 5 << 20
    stream = load("repeat").make("stream", inputs={"COUNT": ints(2), "SIZE": ints(size)})
    first, second = stream.parts()
    assert same(first["PAYLOAD"], np.zeros(size, np.uint8))
    assert same(second["PAYLOAD"], np.ones(size, np.uint8))


def test_a_streams_error_comes_after_the_parts_before_it(load):
    parts = load("repeat").make("stream", inputs={"COUNT": ints(5), "FAIL_AT": ints(2)}).parts()
    assert indices(itertools.islice(parts, 2)) == [0, 1]
    with refused("MODEL_FAILED", "failed at response 2"):
        next(parts)


def test_closing_a_stream_stops_the_model(load, triton):
    stream = load("repeat").make("stream", inputs=ENDLESS)
    assert indices(itertools.islice(stream.parts(), 3)) == [0, 1, 2]
    stream.close()
    wait_until(lambda: "cancelled" in events(triton), "the model to be stopped")
    stream.close()


def test_a_deadline_ends_a_stream(load):
    model = load("repeat")
    with refused("TIMEOUT"):
        list(model.make("stream", inputs=ENDLESS, options={"timeout_ms": 300}).parts())


def test_a_decoupled_model_refuses_plain_inference(load):
    with refused("MODEL_DECOUPLED", "repeat", retryable=False):
        load("repeat").infer({"COUNT": ints(1)})
