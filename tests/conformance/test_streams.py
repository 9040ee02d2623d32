"""Decoupled models."""

import itertools

import numpy as np

from conformance.checks import assert_echo, of_session
from conformance.driver import refused
from conformance.tensors import four, ints, noise, same
from support import wait_until

ENDLESS = {"COUNT": ints(-1)}


def indices(parts):
    return [part["INDEX"].item() for part in parts]


def events(triton):
    return [entry["event"] for entry in triton.journal("repeat")]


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


def test_closing_a_stream_before_its_first_part_stops_the_model(load, daemon, triton):
    with triton.gate() as gate:
        options = {"parameters": gate.parameters}
        stream = load("repeat").make("stream", inputs=ENDLESS, options=options)
        gate.wait_for_arrival()
        stream.close()
    wait_until(lambda: "cancelled" in events(triton), "the model to be stopped")
    wait_until(lambda: of_session(daemon, "in_flight") == 0, "the request to settle")


def test_a_stalled_reader_loses_nothing_and_holds_up_nothing(load, triton):
    stalled = load("repeat").make("stream", inputs={"COUNT": ints(200)})
    wait_until(lambda: "finished" in events(triton), "the model to send every part")
    assert_echo(load("echo").infer(four(7)), 7)
    assert indices(stalled.parts()) == [*range(200)]


def test_an_ordinary_model_streams_one_part_for_a_large_input(load):
    sent = noise(400_000)
    (only,) = load("identity_uint8").make("stream", inputs={"INPUT0": sent}).parts()
    assert same(only["OUTPUT0"], sent)


def test_a_deadline_ends_a_stream(load):
    model = load("repeat")
    with refused("TIMEOUT"):
        list(model.make("stream", inputs=ENDLESS, options={"timeout_ms": 300}).parts())


def test_a_decoupled_model_refuses_plain_inference(load):
    with refused("MODEL_DECOUPLED", "repeat", retryable=False):
        load("repeat").infer({"COUNT": ints(1)})
