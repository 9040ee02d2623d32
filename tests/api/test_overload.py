"""Requests wait in the daemon behind a cap for each model."""

import pytest

from api.client import refused
from api.routes import every_route, lane_only
from api.tensors import assert_same
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["slow", "counter"]

FOUR = {"INPUT0": [1] * 4}
ONE = {"INPUT0": [1]}


@pytest.fixture
def daemon_config():
    return {"models": {"counter": {"max_in_flight": 1, "max_queued": 8}}}


def ids_seen(triton):
    return [entry["id"] for entry in triton.journal("counter")]


@every_route
def test_requests_beyond_the_cap_wait_and_then_run_in_order(client, triton, gate):
    calls = [client.hold(gate, "counter", ONE, id="0")]
    calls += [client.submit("counter", ONE, id=str(n)) for n in (1, 2, 3)]
    assert client.sent_upstream() == 1
    gate.open()
    assert [call.result().id for call in calls] == ids_seen(triton) == ["0", "1", "2", "3"]


def test_a_full_queue_refuses_at_once(client, gate):
    calls = [client.hold(gate, "counter", ONE)]
    calls += [client.submit("counter", ONE) for _ in range(8)]
    with refused("OVERLOADED", "counter") as error:
        client.infer("counter", ONE)
    assert (error.outcome, error.settled, error.retryable) == (pb.OUTCOME_NOT_RUN, True, True)
    assert client.status().counters.shed_requests == 1

    gate.open()
    assert len({client.finish(call)["RUNS"].item() for call in calls}) == 9


@pytest.mark.parametrize(
    ("field", "reason"), [("timeout_us", "TIMEOUT"), ("queue_timeout_us", "OVERLOADED")]
)
def test_a_burst_that_expires_in_the_queue_is_never_sent(client, triton, gate, field, reason):
    lease = client.lease()
    first = client.hold(gate, "counter", ONE, id="first")
    source = [lease.put("INPUT0", [1])]
    for call in [client.start_infer("counter", source, **{field: 20_000}) for _ in range(8)]:
        with refused(reason) as error:
            call.result()
        assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
    assert client.status().counters.shed_requests == 8
    assert client.lease_status(lease).pins == 0

    gate.open()
    first.result()
    client.infer("counter", ONE, id="after")
    assert ids_seen(triton) == ["first", "after"]


@lane_only
def test_a_request_with_too_little_time_left_does_not_come_before_others(client, triton, gate):
    client.hold(gate, "counter", ONE, id="slow")
    wait_until(lambda: client.session_status().idle_ms > 2000, "the model to have proved slow")
    client.start_infer("counter", ONE, id="hopeless", timeout_us=200_000)
    patient = client.start_infer("counter", ONE, id="patient")
    client.status()  # The lane keeps order, so both have arrived.
    gate.open()
    patient.result()
    assert ids_seen(triton)[:2] == ["slow", "patient"]


@every_route
def test_the_queue_timeout_does_not_limit_the_run(client):
    client.infer("slow", FOUR)
    result = client.infer("slow", FOUR, parameters={"delay_ms": 300}, queue_timeout_us=200_000)
    assert_same(result["OUTPUT0"], [1] * 4)


def test_requests_cancelled_or_orphaned_in_the_queue_are_never_sent(client, other, triton, gate):
    first = client.hold(gate, "counter", ONE, id="first")
    cancelled = client.submit("counter", ONE, id="cancelled", number=1)
    other.submit("counter", ONE, id="orphaned")
    cancelled.cancel()
    other.close()
    client.call("Settle", number=1)
    wait_until(lambda: len(client.status().sessions) == 1)

    gate.open()
    first.result()
    client.infer("counter", ONE, id="after")
    assert ids_seen(triton) == ["first", "after"]


def test_an_abandoned_request_counts_against_the_cap_until_it_settles(client, gate):
    client.hold(gate, "counter", ONE).cancel()
    with refused("OVERLOADED"):
        client.infer("counter", ONE, queue_timeout_us=50_000)
    assert client.sent_upstream() == 1


def test_one_sessions_backlog_does_not_come_before_anothers_request(client, other, triton, gate):
    calls = [client.hold(gate, "counter", ONE, id="greedy")]
    calls += [client.submit("counter", ONE, id="greedy") for _ in range(6)]
    calls += [other.submit("counter", ONE, id="modest")]
    gate.open()
    for call in calls:
        call.result()
    assert ids_seen(triton).index("modest") <= 2


@every_route
def test_a_slow_request_holds_up_no_other_model_or_session(client, other, gate):
    client.hold(gate, "counter", ONE)
    client.submit("counter", ONE)
    client.assert_works()

    client.hold(gate, "slow", FOUR)
    assert_same(other.infer("slow", {"INPUT0": [2] * 4})["OUTPUT0"], [2] * 4)
    assert gate.arrivals == 2


@lane_only
def test_without_configuration_every_request_goes_to_triton_at_once(client, gate):
    calls = [client.start_infer("slow", FOUR, parameters=gate.parameters) for _ in range(200)]
    wait_until(lambda: client.sent_upstream() == 200)
    gate.open()
    for call in calls:
        assert_same(client.finish(call)["OUTPUT0"], [1] * 4)


def test_a_queue_timeout_sheds_what_a_model_without_a_cap_cannot_take_on(client, gate):
    fields = {"parameters": gate.parameters, "queue_timeout_us": 50_000}
    calls = [client.start_infer("slow", FOUR, **fields) for _ in range(200)]
    with refused("OVERLOADED") as error:
        calls[-1].result()
    assert error.outcome == pb.OUTCOME_NOT_RUN
    assert client.sent_upstream() < 100
    gate.open()
    assert_same(client.finish(calls[0])["OUTPUT0"], [1] * 4)


def test_a_lease_released_while_its_request_waits_serves_it_still(client, daemon, gate):
    lease = client.lease()
    client.hold(gate, "counter", ONE)
    waiting = client.submit("counter", [lease.put("INPUT0", [1])])
    client.release(lease)
    gate.open()
    assert "RUNS" in client.finish(waiting)
    wait_until(lambda: not daemon.files())


def test_a_stream_of_an_ordinary_model_waits_its_turn_too(client, gate):
    client.hold(gate, "counter", ONE)
    with refused("OVERLOADED"):
        next(client.stream("counter", ONE, queue_timeout_us=20_000))
