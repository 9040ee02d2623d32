import itertools

import numpy as np
import pytest

from api.client import refused
from api.routes import every_route, lane_only
from api.sequences import Track, assert_slot_is_free, steps_seen
from api.tensors import inline
from api.wire import Refusal
from differential.configs import sequence_batching
from support import ROOT, wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = [
    *("running_sum", "running_sums", "forgetful_sum"),
    *("adds_id", "adds_text_id", "sees_text_id", "shape_sequence"),
]
KEYS = [{"id": 7}, {"text_id": "seven é"}, {"handle": 0}]
FRESH_IDS = itertools.count(1000)


@every_route
def test_a_sequence_keeps_its_state_and_always_goes_out_by_grpc(client):
    for key in KEYS:
        track = Track(client, **key)
        assert track.step(1, start=True) == 1
        assert client.session_status().sequences == 1
        assert [track.step(2), track.step(3, end=True)] == [3, 6]
        assert client.session_status().sequences == 0
        assert track.step(5, start=True, end=True) == 5
    assert client.status().counters.http_requests == 0


def test_steps_may_lie_in_leases(client):
    lease = client.lease()
    track = Track(client)
    for value, total in (1, 1), (2, 3), (3, 6):
        io = {"inputs": [lease.put("INPUT0", [value])], "outputs": [lease.room("OUTPUT0", 64)]}
        assert track.step(0, start=value == 1, end=value == 3, **io) == total


def test_a_sessions_sequences_are_apart(client):
    keys = [{"id": 1}, {"text_id": "1"}, {"handle": 1}, {"handle": 2}]
    tracks = [Track(client, **key) for key in keys] + [Track(client, "running_sum", id=1)]
    for n, track in enumerate(tracks):
        track.step(n, start=True)
    assert [track.step(10, end=True) for track in tracks] == [10, 11, 12, 13, 14]


def test_pipelined_steps_go_one_at_a_time_and_in_order(client, gate):
    track = Track(client)
    calls = [client.hold(gate, **track.fields(1, start=True))]
    calls += [client.submit(**track.fields(n, end=n == 10)) for n in range(2, 11)]
    assert client.sent_upstream() == 1
    gate.open()
    totals = [client.finish(call)["OUTPUT0"].item() for call in calls]
    assert totals == list(itertools.accumulate(range(1, 11)))


@lane_only
def test_steps_keep_their_order_while_the_model_is_still_being_looked_up(client):
    track = Track(client)
    lease = client.lease()
    calls = []
    for n in range(1, 101):
        leased = {"inputs": [lease.put("INPUT0", [n], 4 * n)]} if n % 2 else {}
        calls.append(client.start_infer(**track.fields(n, start=n == 1, end=n == 100, **leased)))
    totals = [client.finish(call)["OUTPUT0"].item() for call in calls]
    assert totals == list(itertools.accumulate(range(1, 101)))


@pytest.mark.parametrize(
    ("model", "key", "total"),
    [
        ("adds_id", {"id": 1000}, 1003),
        ("adds_id", {"id": 2**63 - 1}, 3 + (2**63 - 1) % 2**30),
        ("adds_text_id", {"text_id": "2000"}, 2003),
        ("adds_text_id", {"text_id": "x" * 128}, 131),
    ],
)
def test_a_callers_id_reaches_the_model_unchanged(client, model, key, total):
    track = Track(client, model, **key)
    assert [track.step(1, start=True), track.step(2, end=True)] == [1, total]


def test_the_daemon_picks_an_id_of_the_type_that_the_model_takes(client):
    flags = {"start": True, "end": True}
    assert client.infer(**Track(client, "sees_text_id").fields(1, **flags)).parameters[
        "seen_text_id"
    ]
    assert Track(client, "adds_id").step(1, **flags) >= 1


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_two_sessions_may_use_one_id(client, other, key):
    mine, theirs = Track(client, **key), Track(other, **key)
    assert [mine.step(1, start=True), theirs.step(100, start=True)] == [1, 100]
    assert [mine.step(2, end=True), theirs.step(200, end=True)] == [3, 300]


@pytest.mark.parametrize(("model", "key"), [("adds_id", KEYS[0]), ("sees_text_id", KEYS[1])])
def test_an_id_that_the_model_sees_is_never_replaced(client, other, gate, model, key):
    mine, theirs = Track(client, model, **key), Track(other, model, **key)
    mine.step(1, start=True)
    with refused("SEQUENCE_IN_USE"):
        theirs.step(1, start=True)
    mine.step(1, end=True)
    assert theirs.step(5, start=True) == 5


def test_an_id_is_held_until_its_end_has_returned(client, other, gate):
    mine, theirs = Track(client, "adds_id", id=7), Track(other, "adds_id", id=7)
    last = client.hold(gate, **mine.fields(1, start=True, end=True))
    with refused("SEQUENCE_IN_USE"):
        theirs.step(1, start=True)
    gate.open()
    last.result()
    assert theirs.step(1, start=True, end=True) == 8


def test_the_first_step_must_be_a_start_and_only_the_first(client, other, triton):
    track = Track(client, id=7)
    with refused("SEQUENCE_NOT_STARTED"):
        track.step(1)
    track.step(2, start=True)
    with refused("SEQUENCE_IN_USE"):
        track.step(3, start=True)
    with refused("SEQUENCE_NOT_STARTED"):
        Track(other, id=7).step(4)
    assert track.step(5, end=True) == 7
    with refused("SEQUENCE_NOT_STARTED"):
        track.step(6)
    assert steps_seen(triton, "running_sums") == [(2, True, False), (5, False, True)]


def test_a_step_that_is_refused_or_fails_leaves_the_sequence_open(client):
    track = Track(client)
    track.step(1, start=True)
    with refused("TENSOR_MISMATCH"):
        track.step(0, end=True, inputs={"INPUT0": [1, 2]})
    with refused("MODEL_FAILED"):
        track.step(100, parameters={"fail": "bad frame"})
    assert track.step(2, end=True) == 3


def test_end_sequence_sends_zeros_after_the_steps_already_sent(client, triton, gate):
    track = Track(client, "running_sum")
    track.end()
    calls = [client.hold(gate, **track.fields(1, start=True)), client.submit(**track.fields(2))]
    with refused("TIMEOUT"):
        track.end(timeout_us=20_000)
    gate.open()
    assert [client.finish(call)["OUTPUT0"].item() for call in calls] == [1, 3]

    wait_until(lambda: client.session_status().sequences == 0)
    track.end()
    seen = steps_seen(triton, "running_sum")
    assert seen == [(1, True, False), (2, False, False), (0, False, True)]
    assert_slot_is_free(client)


def test_a_sequence_ends_with_its_session(client, other, triton):
    Track(other, "running_sum").step(5, start=True)
    other.close()
    assert_slot_is_free(client)
    assert steps_seen(triton, "running_sum")[:2] == [(5, True, False), (0, False, True)]


def test_a_start_abandoned_while_it_waits_for_a_slot_is_ended_too(client, other):
    holder = Track(client, "running_sum")
    holder.step(1, start=True)
    other.submit(**Track(other, "running_sum").fields(2, start=True))
    wait_until(lambda: client.sent_upstream() == 2)
    other.close()
    wait_until(lambda: any(session.ended for session in client.status().sessions))

    assert holder.step(1, end=True) == 2
    wait_until(lambda: len(client.status().sessions) == 1)
    assert_slot_is_free(client)


@pytest.mark.parametrize("last", [False, True], ids=["start", "end"])
def test_a_step_that_fails_in_the_model_keeps_no_slot(client, other, last):
    with refused("MODEL_FAILED"):
        Track(other, "running_sum").step(1, start=True, end=last, parameters={"fail": "no"})
    other.close()
    assert_slot_is_free(client)


def test_the_queue_timeout_ends_the_wait_for_a_slot(client):
    holder, late = Track(client, "running_sum", handle=1), Track(client, "running_sum", handle=2)
    holder.step(1, start=True)
    with refused("OVERLOADED") as error:
        late.step(1, start=True, queue_timeout_us=20_000)
    assert error.outcome == pb.OUTCOME_NOT_RUN
    holder.end()
    assert late.step(3, start=True, end=True) == 3


@pytest.mark.parametrize("give_up", ["cancel", "timeout"])
def test_a_step_that_was_given_up_in_flight_still_comes_before_the_next(client, gate, give_up):
    track = Track(client)
    track.step(1, start=True)
    call = client.hold(gate, **track.fields(2, timeout_us=300_000 * (give_up == "timeout")))
    if give_up == "cancel":
        call.cancel()
    with refused("CANCELLED" if give_up == "cancel" else "TIMEOUT"):
        call.result()
    last = client.submit(**track.fields(4, end=True))
    gate.open()
    assert client.finish(last)["OUTPUT0"].item() == 7


def test_a_decoupled_model_may_be_stateful(client, other, triton):
    config = (triton.repository.path / "repeat/config.pbtxt").read_text()
    model = triton.add_model("repeat_in_sequence", config + sequence_batching(""))

    def step(client, count, **flags):
        return len(list(client.stream(model, {"COUNT": [count]}, sequence={"id": 1}, **flags)))

    assert [step(other, 2, sequence_start=True), step(other, 3)] == [2, 3]
    other.close()
    assert step(client, 1, sequence_start=True, sequence_end=True) == 1

    # Each request is noted by a thread of its own, so the journal's order is not Triton's.
    def seen():
        requests = [it for it in triton.journal(model) if it["event"] == "request"]
        return sorted((it["inputs"]["COUNT"][0], it["end"]) for it in requests)

    wait_until(lambda: len(seen()) == 4, "the closing request")
    assert seen() == [(0, True), (1, True), (2, False), (3, False)]


@lane_only
def test_starts_that_wait_for_a_slot_do_not_block_its_holder(client):
    holder = Track(client, "running_sum", handle=0)
    holder.step(1, start=True)
    waiting = [
        client.start_infer(**Track(client, "running_sum", handle=n).fields(n, start=True, end=True))
        for n in range(1, 101)
    ]
    assert holder.step(1, end=True) == 2
    assert [client.finish(call)["OUTPUT0"].item() for call in waiting] == list(range(1, 101))


def test_the_closing_request_repeats_the_last_shape_tensor(client, other):
    def step(client, shape, **flags):
        inputs = [inline("INPUT0", np.ones((1, 3), np.float32)), shape]
        return client.infer(**Track(client, "shape_sequence").fields(0, inputs=inputs, **flags))

    step(other, inline("SHAPE", [5, 1]), start=True)
    lease = other.lease()
    step(other, lease.put("SHAPE", [6, 1]))
    lease.put("SHAPE", [99, 99])
    other.close()
    result = step(client, inline("SHAPE", [1, 1]), start=True, end=True)
    assert result.parameters["previous_shape"] == 6


@pytest.mark.parametrize(
    "daemon_config", [{"models": {"running_sums": {"end_abandoned_sequences": False}}}]
)
def test_ending_abandoned_sequences_can_be_turned_off(client, daemon, triton):
    Track(client, id=next(FRESH_IDS)).step(5, start=True)
    client.close()
    daemon.wait_until_empty()
    assert steps_seen(triton, "running_sums") == [(5, True, False)]


def test_a_sequence_that_triton_forgot_is_lost_and_never_restarted(client, other, triton):
    track = Track(client, "forgetful_sum")
    track.step(1, start=True)
    # The model has one slot, so another sequence runs only once Triton has dropped the first.
    Track(other, "forgetful_sum").step(2, start=True, end=True)

    with refused("SEQUENCE_LOST") as error:
        track.step(3)
    assert error.outcome == pb.OUTCOME_NOT_RUN
    assert len(triton.journal("forgetful_sum")) == 2
    assert track.step(4, start=True, end=True) == 4


class TestShared:
    def test_processes_take_turns_without_a_session(self, client, connect, daemon, triton):
        key = {"id": next(FRESH_IDS), "shared": True}
        assert Track(client, "adds_id", **key).step(1, start=True) == 1
        client.close()
        daemon.wait_until_empty()

        first, second = (Track(connect(daemon, session=False), "adds_id", **key) for _ in range(2))
        assert [first.step(2), second.step(3, end=True)] == [3, 6 + key["id"]]
        assert len(triton.journal("adds_id")) == 3

    def test_a_start_restarts_it_and_end_sequence_ends_it(self, client, other):
        key = {"text_id": "web", "shared": True}
        mine, theirs = Track(client, "running_sum", **key), Track(other, "running_sum", **key)
        mine.step(5, start=True)
        assert [theirs.step(1, start=True), mine.step(1)] == [1, 2]
        theirs.end(session="")
        assert_slot_is_free(client)

    def test_it_is_lost_once_triton_has_forgotten_it(self, client, other):
        shared = Track(client, "forgetful_sum", id=7, shared=True)
        shared.step(1, start=True)
        Track(other, "forgetful_sum").step(2, start=True, end=True)
        with refused("SEQUENCE_LOST"):
            shared.step(3)

    @pytest.mark.parametrize("daemon_config", [{"limits": {"total": {"sequences": 1}}}])
    def test_once_it_is_lost_it_counts_against_no_quota(self, client, other):
        shared = Track(client, "forgetful_sum", id=7, shared=True)
        shared.step(1, start=True)

        def start_another():
            try:
                return Track(other).step(2, start=True, end=True)
            except Refusal as refusal:
                assert refusal.reason == "QUOTA_EXCEEDED"
                return None

        assert wait_until(start_another, "the quota to be refunded") == 2
        with refused("SEQUENCE_LOST"):
            shared.step(3)

    def test_it_is_never_renamed(self, client, other):
        Track(other, id=7).step(1, start=True)
        with refused("SEQUENCE_IN_USE"):
            Track(client, id=7, shared=True).step(1, start=True)

    def test_a_private_sequence_with_its_id_is_another(self, client, other):
        shared, private = Track(client, id=7, shared=True), Track(other, id=7)
        assert [shared.step(1, start=True), private.step(100, start=True)] == [1, 100]
        assert [shared.step(2, end=True), private.step(200, end=True)] == [3, 300]


def test_the_daemon_works_out_which_step_is_the_start(client):
    fields = {"sequence": {"handle": 1}, "sequence_start_if_closed": True}
    calls = [
        client.start_infer("running_sums", {"INPUT0": [value]}, sequence_end=value == 3, **fields)
        for value in (1, 2, 3, 4, 5)
    ]

    assert [client.finish(call)["OUTPUT0"][0] for call in calls] == [1, 3, 6, 4, 9]


def test_steps_go_to_triton_without_waiting_for_each_others_answers(client, triton, gate):
    fields = {"inputs": {"INPUT0": [1]}, "sequence": {"id": 7}}
    first = triton.gate()
    calls = [client.hold(first, "running_sums", sequence_start=True, **fields)]
    calls.append(client.submit("running_sums", parameters=gate.parameters, **fields))
    calls += [client.submit("running_sums", **fields) for _ in range(8)]
    first.open()
    wait_until(lambda: client.sent_upstream() == 10, "all steps to be sent")
    gate.open()

    assert [client.finish(call)["OUTPUT0"][0] for call in calls] == list(range(1, 11))


@lane_only
@pytest.mark.parametrize("second_is", ["read", "failed", "cancelled"])
def test_a_streamed_step_that_is_not_read_does_not_hold_up_an_earlier_one(
    client, triton, gate, second_is
):
    if not triton.is_loaded("streamed_steps"):
        repeat = (ROOT / "tests/models/repeat/config.pbtxt").read_text()
        triton.add_model("streamed_steps", repeat + sequence_batching(""))

    def start(inputs, **fields):
        request = client.request("streamed_steps", inputs, sequence={"handle": 1}, **fields)
        return client.wire.start("InferStream", pb.InferStreamRequest(request=request), window=20)

    first = start({"COUNT": [1]}, sequence_start=True, parameters=gate.parameters)
    second = start({"COUNT": [41], "FAIL_AT": [40 if second_is == "failed" else 41]})
    wait_until(lambda: any("sent" in it for it in triton.journal("streamed_steps")))
    gate.open()
    assert len(list(first)) == 1

    assert len(list(itertools.islice(second, 20))) == 20
    if second_is != "cancelled":
        second.credit(100)
    if second_is == "read":
        assert len(list(second)) == 21
    elif second_is == "failed":
        assert len(list(itertools.islice(second, 20))) == 20
        with refused("MODEL_FAILED"):
            next(second)
    else:
        second.cancel()
