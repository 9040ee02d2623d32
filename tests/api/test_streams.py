"""Decoupled models."""

import contextlib
import time

import numpy as np
import pytest

from api.client import KIB, MIB, refused
from api.routes import every_route, lane_only
from api.tensors import assert_same
from contract.fake_triton import FakeTriton
from support import DEADLINE, wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["repeat"]

ENDLESS = {"COUNT": [-1]}


def index_of(client, message, size=4):
    """The number of one of `repeat`'s responses, which must be intact."""
    result = client.read(message.response)
    index = result["INDEX"].item()
    assert_same(result["PAYLOAD"], np.full(size, index % 256, np.uint8))
    return index


def wait_for_end(triton):
    """The model's note on how its one stream ended."""
    return wait_until(lambda: triton.journal("repeat")[1:], "the model to stop")[0]


@every_route
def test_any_number_of_responses_arrive_intact_and_in_order(client):
    for count in 0, 1, 2000:
        stream = client.stream("repeat", {"COUNT": [count]})
        assert [index_of(client, message) for message in stream] == list(range(count))
    counters = client.status().counters
    assert (counters.stream_requests, counters.http_requests) == (3, 0)
    assert client.session_status().in_flight == 0


def test_a_stream_carries_a_requests_options(client, triton):
    options = {"id": "mine", "parameters": {"voice": "alto"}, "session": ""}
    (message,) = client.stream("repeat", {"COUNT": [1]}, ["INDEX"], **options)
    response = message.response
    assert (response.model, response.version, response.id) == ("repeat", "1", "mine")
    assert [output.name for output in response.outputs] == ["INDEX"]
    assert not response.parameters
    request = triton.journal("repeat")[0]
    assert (request["id"], request["parameters"]) == ("mine", {"voice": "alto"})


def test_an_ordinary_model_answers_once(client):
    (message,) = client.stream("echo", {"INPUT0": [1, 2]})
    assert_same(client.read(message.response)["OUTPUT0"], [1, 2])


def test_inputs_may_be_leased_and_outputs_are_always_inline(client):
    lease = client.lease()
    inputs = [lease.put("COUNT", [2]), lease.put("SIZE", [2 * MIB], 64)]
    messages = list(client.stream("repeat", inputs))
    assert [index_of(client, message, 2 * MIB) for message in messages] == [0, 1]
    assert not any(message.response.leases for message in messages)
    assert client.lease_status(lease).pins == 0

    with refused("INVALID_REQUEST"):
        next(client.stream("repeat", inputs, [lease.room("INDEX", 128)]))


def test_a_bad_request_is_refused_as_by_infer(client):
    with refused("TENSOR_MISMATCH", "COUNT"):
        next(client.stream("repeat", {"COUNT": [1, 2]}))
    with refused("MODEL_UNAVAILABLE"):
        next(client.stream("nothing"))
    with refused("INVALID_REQUEST"):
        next(client.start("InferStream"))
    assert client.sent_upstream() == 0


@pytest.mark.parametrize("good", [0, 3])
def test_an_error_in_mid_stream_comes_after_the_responses_before_it(client, good):
    stream = client.stream("repeat", {"COUNT": [10], "FAIL_AT": [good]})
    assert [index_of(client, next(stream)) for _ in range(good)] == list(range(good))
    with refused("MODEL_FAILED", f"failed at response {good}") as error:
        next(stream)
    assert error.outcome == pb.OUTCOME_RAN
    wait_until(lambda: client.session_status().in_flight == 0)


def test_a_stream_that_fails_and_then_ends_is_read_to_its_end(client):
    lease = client.lease()
    for _ in range(20):
        with refused("MODEL_FAILED") as error:
            list(client.stream("repeat", [lease.put("COUNT", [3]), lease.put("FAIL_AT", [1], 64)]))
    # Had they been cancelled, each would have needed a fence. A slow host may cancel a few.
    assert client.status().counters.registrations < 10
    assert error.outcome == pb.OUTCOME_RAN


class Repeater(FakeTriton):
    """Repeats a model's first response. Unlike Triton, it survives a cancellation at any moment."""

    def __init__(self, address, gap, burst):
        super().__init__(address, "2.51.0")
        self._gap, self._burst = gap, burst

    def _relay_stream(self, requests, context):
        first, *_ = self._real.ModelStreamInfer(iter([next(requests)]))
        context.add_callback(self.cancelled.set)
        while context.is_active():
            yield from [first] * self._burst
            time.sleep(self._gap)


@lane_only
@pytest.mark.parametrize(("gap", "burst"), [(0.0003, 1), (0.003, 1), (0.04, 4), (0.5, 1)])
def test_an_endless_stream_stops_whatever_its_pace(make_daemon, connect, triton, gap, burst):
    with contextlib.closing(Repeater(triton.grpc_address, gap, burst)) as upstream:
        daemon = make_daemon(upstream.grpc_address)
        client = connect(daemon)
        stream = client.stream("repeat", {"COUNT": [1]})
        assert [index_of(client, next(stream)) for _ in range(2)] == [0, 0]
        stream.cancel()
        assert upstream.cancelled.wait(DEADLINE)
        wait_until(lambda: client.session_status().in_flight == 0)
        daemon.stop()


def test_streams_interleave(client, gate):
    held = client.stream("repeat", {"COUNT": [2]}, parameters=gate.parameters)
    gate.wait_for_arrival()
    assert len(list(client.stream("repeat", {"COUNT": [3]}))) == 3
    gate.open()
    assert [index_of(client, message) for message in held] == [0, 1]


def test_cancelling_stops_the_model_and_frees_the_inputs(client, triton):
    lease = client.lease()
    stream = client.stream("repeat", [lease.put("COUNT", [-1])], number=1)
    next(stream)
    assert client.lease_status(lease).pins == 1
    stream.cancel()
    with refused("CANCELLED"):
        list(stream)

    assert wait_for_end(triton)["event"] == "cancelled"
    client.call("Settle", number=1)
    client.assert_works(lease)


def test_a_timeout_stops_the_model(client, triton):
    received = []
    timeout_us = 100_000
    # On a busy machine the timeout may pass before the model has begun.
    while not received:
        timeout_us *= 2
        with refused("TIMEOUT"):
            for message in client.stream(
                "repeat", ENDLESS, id=str(timeout_us), timeout_us=timeout_us
            ):
                received.append(message.response.id)
    cancelled = {"event": "cancelled", "id": received[0]}.items()
    wait_until(lambda: any(cancelled <= entry.items() for entry in triton.journal("repeat")))


@pytest.mark.parametrize("with_session", [True, False])
def test_a_reader_that_goes_away_stops_the_model(connect, daemon, triton, with_session):
    client = connect(daemon, session=with_session)
    next(client.stream("repeat", ENDLESS))
    client.close()
    assert wait_for_end(triton)["event"] == "cancelled"
    daemon.wait_until_empty()


def test_a_stalled_reader_costs_bounded_memory_and_loses_nothing(client, other, daemon, triton):
    count, size = 600, 256 * KIB
    before = daemon.resident_bytes()
    stream = client.stream("repeat", {"COUNT": [count], "SIZE": [size]})
    assert wait_for_end(triton)["sent"] == count
    other.assert_works()
    assert daemon.resident_bytes() - before < count * size / 3

    assert [index_of(client, message, size) for message in stream] == list(range(count))


@lane_only
def test_a_stream_sends_no_more_than_its_credit(client, triton):
    request = pb.InferStreamRequest(request=client.request("repeat", {"COUNT": [10]}))
    stream = client.wire.start("InferStream", request, window=2)
    wait_for_end(triton)

    for credit, expected in (3, [0, 1]), (5, [2, 3, 4]):
        assert [index_of(client, next(stream)) for _ in expected] == expected
        client.assert_works()
        assert not client.wire.unread[stream.number]
        stream.credit(credit)
    assert [index_of(client, message) for message in stream] == [5, 6, 7, 8, 9]


@lane_only
def test_a_stream_that_is_out_of_credit_can_be_cancelled(client, triton):
    request = pb.InferStreamRequest(request=client.request("repeat", ENDLESS))
    stream = client.wire.start("InferStream", request, window=1)
    next(stream)
    stream.cancel()
    with refused("CANCELLED"):
        next(stream)
    assert wait_for_end(triton)["event"] == "cancelled"
