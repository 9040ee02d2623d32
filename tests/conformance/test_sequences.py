"""Stateful models: no step is skipped, and every sequence is ended once."""

import re

import pytest

from conformance.checks import of_session
from conformance.driver import Failure, refused
from conformance.tensors import ints
from conformance.test_promises import TIMEOUT_MS, promptly, stopped, time_out_once_sent
from support import wait_until

REFUSED_BY_THE_DAEMON = {"parameters": {"priority": 1}}


def time_out(model, daemon, value, gate):
    """Returns a new sequence, whose first step has timed out and is held at the gate.

    A stalled daemon may drop the step, which spoils the sequence, so then another is made.
    """

    def attempt():
        sequence = model.make("sequence")
        with refused("TIMEOUT"):
            sequence.step(value, options={"timeout_ms": TIMEOUT_MS, "parameters": gate.parameters})
        wait_until(lambda: gate.arrivals or not of_session(daemon, "in_flight"), "the step's fate")
        if gate.arrivals:
            return sequence
        sequence.close()
        return None

    return wait_until(attempt, "a step to reach the model")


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
    with refused("SEQUENCE_NOT_STARTED", "ended"):
        sequence.step(3)
    sequence.close()
    client.close()
    daemon.wait_until_empty()
    steps = [(s["sequence"], s["start"], s["end"]) for s in triton.journal("running_sums")]
    assert steps == [(42, True, False), (42, False, True)]


def test_the_callers_id_reaches_the_model_and_the_first_step_may_be_the_last(load):
    assert load("adds_id").make("sequence", sequence_id=700).step(1, end=True) == 701
    named = load("sees_text_id").make("sequence", sequence_id="caméra 1")
    result = named.start("step", inputs={"INPUT0": ints(1)}, end=True).outputs()
    assert result.parameters["seen_text_id"] == "caméra 1"


def test_steps_may_come_from_a_lease_of_the_same_model(load):
    model = load("running_sums")
    one, other, lease = model.make("sequence"), model.make("sequence"), model.make("lease")
    lease.call("write", inputs={"INPUT0": ints(10)})
    assert [one.step(1), other.step(lease), one.step(lease), other.step(2)] == [1, 10, 11, 12]
    with pytest.raises(Failure, match="INVALID_REQUEST") as caught:
        one.step(load("slow").make("lease"))
    assert re.search(r"lease.*(model|'running_sums')", caught.value.message)
    assert one.step(lease, end=True) == 21
    with refused("SEQUENCE_NOT_STARTED"):
        one.step(lease)


@pytest.mark.parametrize("name", [77, "visit"], ids=["number", "text"])
def test_clients_take_turns_at_a_shared_sequence(load, connect, daemon, triton, name):
    model = load("running_sums")

    def join(model, **fields):
        return model.make("sequence", sequence_id=name, shared=True, **fields)

    for start, total in [(True, 1), (False, 2), (True, 1)]:  # The second start restarts it.
        worker = connect(daemon)
        turn = join(worker.model("running_sums"), start=start)
        assert turn.step(1) == total
        turn.close()
        worker.close()
        wait_until(lambda: len(daemon.status()["sessions"]) == 1, "the worker's session to end")

    last, lease = join(model, start=False), model.make("lease")
    lease.call("write", inputs={"INPUT0": ints(10)})
    assert last.step(lease, end=True) == 11
    with refused("SEQUENCE_NOT_STARTED", outcome="NOT_RUN"):
        join(model, start=False).step(1)
    steps = [(s["start"], s["end"]) for s in triton.journal("running_sums")]
    assert steps == [(True, False), (False, False), (True, False), (False, True)]


def test_a_step_that_outlasts_its_queue_timeout_may_be_tried_again(load):
    one_slot = load("running_sum")
    holder, late = one_slot.make("sequence"), one_slot.make("sequence")
    holder.step(1)
    with refused("OVERLOADED", outcome="NOT_RUN"):
        late.step(2, options={"queue_timeout_ms": 20})
    holder.close()
    assert late.step(3) == 3


def test_closing_a_sequence_ends_it(load, triton):
    sequence = load("running_sums").make("sequence")
    sequence.step(1)
    sequence.close()
    wait_until(lambda: triton.journal("running_sums")[-1]["end"], "the sequence to be ended")
    with pytest.raises(Failure):
        sequence.step(1)
    sequence.close()


def test_a_step_keeps_its_timeout_while_the_daemon_is_stopped(load, daemon):
    sequence = load("running_sums").make("sequence")
    sequence.step(1)
    with stopped(daemon), promptly():
        with refused("TIMEOUT"):
            sequence.step(1, options={"timeout_ms": TIMEOUT_MS})
        sequence.close()


def test_closing_a_sequence_does_not_wait_for_a_start_that_timed_out(load):
    one_slot = load("running_sum")
    holder, waiter = one_slot.make("sequence"), one_slot.make("sequence")
    assert holder.step(1) == 1
    with promptly():
        with refused("TIMEOUT"):
            waiter.step(10, options={"timeout_ms": TIMEOUT_MS})
        waiter.close()
    assert holder.step(1, end=True) == 2
    # The abandoned start takes the slot first, so this step shows that it was ended.
    assert one_slot.make("sequence").step(5, end=True) == 5


def test_a_step_that_was_refused_to_its_caller_may_be_tried_again(load):
    sequence = load("running_sums").make("sequence")
    for total in (1, 2):
        with refused("TENSOR_MISMATCH", outcome="NOT_RUN"):
            sequence.call("step", inputs={"INPUT0": ints(1, 1)})
        assert sequence.step(1) == total


def test_a_last_step_that_the_daemon_refused_ends_nothing(load):
    sequence = load("running_sums").make("sequence")
    for total in (1, 2):
        with refused("INVALID_REQUEST", outcome="NOT_RUN"):
            sequence.step(100, end=True, options=REFUSED_BY_THE_DAEMON)
        assert sequence.step(1) == total


def test_steps_that_are_made_at_once_each_run_once(load):
    sequence = load("running_sums").make("sequence")
    results = sequence.start("step", inputs={"INPUT0": ints(1)}, times=100).results()
    assert sorted(result["OUTPUT0"].item() for result in results) == [*range(1, 101)]
    assert sequence.step(1, end=True) == 101


def test_a_step_that_timed_out_but_ran_counts(load, daemon, triton):
    with triton.gate() as gate:
        sequence = time_out(load("running_sums"), daemon, 5, gate)
    assert sequence.step(1) == 6


def test_a_step_that_timed_out_and_never_ran_fails_the_later_ones(load, daemon, triton):
    sequence = load("running_sums").make("sequence")
    sequence.step(1)
    with stopped(daemon):
        time_out_once_sent(lambda **limit: sequence.step(2, options=REFUSED_BY_THE_DAEMON | limit))
    for _ in range(2):
        with refused("SEQUENCE_STEP_MISSED", outcome="NOT_RUN"):
            sequence.step(3)
    sequence.close()
    wait_until(lambda: of_session(daemon, "sequences") == 0, "the sequence to be ended")
    assert [step["inputs"]["INPUT0"] for step in triton.journal("running_sums")] == [[1], [0]]


def test_closing_does_not_wait_behind_a_step_that_the_model_still_has(load, daemon, triton):
    with triton.gate() as gate:
        sequence = time_out(load("running_sums"), daemon, 1, gate)
        with promptly():
            sequence.close()
    wait_until(lambda: of_session(daemon, "sequences") == 0, "the sequence to be ended")


def test_a_rival_for_an_id_neither_joins_nor_ends_the_sequence_that_has_it(load):
    model = load("running_sums")
    holder, rival = (model.make("sequence", sequence_id=9) for _ in range(2))
    assert holder.step(1) == 1
    for _ in range(2):
        with refused("SEQUENCE_IN_USE", outcome="NOT_RUN"):
            rival.step(100)
    rival.close()
    assert holder.step(1, end=True) == 2


def test_the_id_of_a_closed_sequence_can_be_used_at_once(load):
    model = load("running_sums")
    for _ in range(20):
        sequence = model.make("sequence", sequence_id=9)
        assert [sequence.step(1), sequence.step(1)] == [1, 2]
        sequence.close()


def test_a_sequence_that_never_began_reaches_no_model(load, triton):
    model = load("running_sums")
    model.make("sequence").close()
    assert model.make("sequence").step(3, end=True) == 3
    assert [(s["start"], s["end"]) for s in triton.journal("running_sums")] == [(True, True)]


def test_a_sequence_that_triton_forgot_is_never_restarted(load, triton):
    model = load("forgetful_sum")
    forgotten = model.make("sequence")
    forgotten.step(1)
    model.make("sequence").step(1, end=True)  # It gets the one slot only once Triton has forgotten.
    with refused("SEQUENCE_LOST"):
        forgotten.step(1)
    with pytest.raises(Failure):
        forgotten.step(1)
    assert len(triton.journal("forgetful_sum")) == 2
