"""A step that did not run fails the steps that were sent after it without waiting."""

import pytest

from api.client import refused
from api.sequences import Track, steps_seen
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["running_sums"]


def test_a_step_runs_only_if_the_one_that_it_names_did(client, triton):
    track = Track(client)
    assert track.step(1, start=True, number=1) == 1
    assert track.step(2, number=2, previous_step=1) == 3
    # Number 3 was refused on its way, so the daemon never saw it.
    for number in 4, 5:
        with refused("SEQUENCE_STEP_MISSED") as error:
            track.step(100, number=number, previous_step=number - 1)
        assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
    track.end()
    assert [value for value, _, _ in steps_seen(triton, "running_sums")] == [1, 2, 0]


def test_a_step_that_the_model_failed_did_run(client):
    track = Track(client)
    track.step(1, start=True, number=1)
    with refused("MODEL_FAILED"):
        track.step(5, number=2, parameters={"fail": "on purpose"})
    assert track.step(2, number=3, previous_step=2) == 3


def test_steps_that_wait_behind_one_that_is_dropped_fail_too(client, gate):
    track = Track(client)
    first = client.hold(gate, **track.fields(1, start=True))
    dropped, *later = (client.submit(**track.fields(value)) for value in (10, 100, 1000))
    dropped.cancel()
    with refused("CANCELLED"):
        dropped.result()
    wait_until(lambda: client.session_status().in_flight < 4, "the cancellation to arrive")
    gate.open()

    first.result()
    for call in later:
        with refused("SEQUENCE_STEP_MISSED"):
            call.result()
    # Its caller knows by now, and may go on.
    assert track.step(2) == 3


def test_another_workers_steps_on_a_shared_sequence_go_on(client, other, gate):
    mine, theirs = (Track(each, id=7, shared=True) for each in (client, other))
    first = client.hold(gate, **mine.fields(1, start=True, number=1))
    dropped = client.submit(**mine.fields(10, number=2, previous_step=1))
    theirs_call = other.submit(**theirs.fields(100, number=9))
    dropped.cancel()
    with refused("CANCELLED"):
        dropped.result()
    wait_until(lambda: client.session_status().in_flight == 1, "the cancellation to arrive")
    gate.open()
    first.result()
    assert other.finish(theirs_call)["OUTPUT0"].item() == 101
    assert mine.step(2, number=3, previous_step=1, end=True) == 103


@pytest.mark.parametrize("daemon_config", [{"limits": {"per_session": {"sequences": 2}}}])
def test_sequences_have_a_quota(client, other):
    first, second, third = (Track(client, handle=handle) for handle in range(3))
    first.step(1, start=True)
    second.step(1, start=True)
    with refused("QUOTA_EXCEEDED", "limits.per_session.sequences is 2"):
        third.step(1, start=True)
    assert Track(other).step(5, start=True) == 5
    assert first.step(1, end=True) == 2
    assert third.step(7, start=True) == 7
