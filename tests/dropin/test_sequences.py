"""Sequences behave as in Triton, but belong to their process."""

import pytest

from differential.configs import sequence_batching
from dropin.app import fails, message, number, parameters
from dropin.memory import inline
from dropin.transcript import compared
from dropin.watching import session_of
from support import wait_until
from support.repository import MODELS as MODEL_FOLDER

MODELS = ["running_sum", "running_sums", "adds_id", "forgetful_sum", "sees_text_id"]
IDS = pytest.mark.parametrize("sequence_id", [1000, "lobby é"])


@pytest.fixture
def routes():
    return ["http"]


@IDS
@compared
def test_unary_steps(app, triton, sequence_id):
    for _ in range(2):
        assert app.step("running_sums", sequence_id, 1, start=True) == 1
        assert app.step("running_sums", sequence_id, 2) == 3
        assert app.step("running_sums", sequence_id, 4, end=True) == 7
    assert app.step("running_sums", sequence_id, 9, start=True, end=True) == 9
    assert [step["sequence"] for step in triton.journal("running_sums")] == [sequence_id] * 7


@compared
def test_streamed_sequences_interleave(app):
    stream = app.stream()
    for step in range(20):
        for sequence_id, value in (1, 1), (2, 100), ("1", 10_000):
            flags = {"sequence_start": step == 0, "sequence_end": step == 19}
            stream.send("running_sums", {"INPUT0": [value]}, sequence_id=sequence_id, **flags)
    expected = [step * value for step in range(1, 21) for value in (1, 100, 10_000)]
    assert [number(result) for result in stream.finish()] == expected


@compared
def test_a_sequence_spans_calls_streams_and_connections(app):
    app.step("running_sums", 5, 1, start=True)
    stream = app.stream()
    stream.send("running_sums", {"INPUT0": [2]}, sequence_id=5)
    assert [number(result) for result in stream.finish()] == [3]
    last = app.connect().infer(
        "running_sums", [inline("INPUT0", [4])], sequence_id=5, sequence_end=True
    )
    assert number(last) == 7


@pytest.mark.parametrize("routes", [["http", "copying"]])
@compared
def test_steps_in_shared_memory(app):
    region = app.region()
    for step, total in enumerate([5, 10, 15]):
        flags = {"sequence_id": 3, "sequence_start": step == 0, "sequence_end": step == 2}
        app.infer(
            "running_sum", [region.put("INPUT0", [5])], [region.room("OUTPUT0", 64, 4)], **flags
        )
        assert region.holds([total], 64)


@compared
def test_a_model_sees_the_callers_own_id(app):
    assert app.step("adds_id", 1000, 1, start=True, end=True) == 1001
    flags = {"sequence_id": "lobby", "sequence_start": True, "sequence_end": True}
    assert (
        parameters(app.infer("sees_text_id", {"INPUT0": [1]}, **flags))["seen_text_id"] == "lobby"
    )


@compared
def test_a_second_start_begins_afresh(app):
    app.step("running_sum", 5, 1, start=True)
    assert app.step("running_sum", 5, 2, start=True) == 2
    assert app.step("running_sum", 5, 4, end=True) == 6


@compared
def test_a_step_that_fails_leaves_its_sequence_open(app):
    app.step("running_sum", 5, 1, start=True)
    with fails("INVALID_ARGUMENT"):
        app.infer("running_sum", {"WRONG": [1]}, sequence_id=5, sequence_end=True)
    with fails("INTERNAL", "no luck"):
        app.infer("running_sum", {"INPUT0": [2]}, sequence_id=5, parameters={"fail": "no luck"})
    assert app.step("running_sum", 5, 4, end=True) == 5


@compared
def test_a_model_without_state_ignores_sequence_parameters(app):
    assert app.step("echo", 5, 1) == 1
    assert app.step("echo", "lobby", 2, start=True) == 2
    flag_alone = {"sequence_start": {"bool_param": True}, "sequence_id": {"int64_param": 0}}
    app.stub.ModelInfer(message("echo", {"INPUT0": [1]}, parameters=flag_alone))


@compared
def test_steps_that_triton_refuses(app):
    app.step("running_sums", 6, 1, start=True, end=True)
    for sequence_id in 5, "lobby", 6:
        with fails("INVALID_ARGUMENT", "START flag", sequence_id):
            app.step("running_sums", sequence_id, 1)
    for sequence_id in 0, "x" * 129:
        with fails(None, "correlation ID"):
            app.step("running_sums", sequence_id, 1, start=True, end=True)
    stream = app.stream()
    stream.send("running_sums", {"INPUT0": [1]}, sequence_id=5, request_id="mine")
    (error,) = stream.finish()
    assert "START flag" in error.message()


@compared
def test_sequences_wait_for_a_slot_for_as_long_as_they_allow(app):
    app.step("running_sum", 1, 1, start=True)
    whole = {"sequence_start": True, "sequence_end": True}
    with fails("UNAVAILABLE", "timeout"):
        app.infer("running_sum", {"INPUT0": [1]}, sequence_id=2, timeout=1000, **whole)
    waiting = [
        app.start("running_sum", {"INPUT0": [n]}, sequence_id=n, **whole) for n in range(3, 13)
    ]
    assert app.step("running_sum", 1, 1, end=True) == 2
    assert [number(each.result()) for each in waiting] == list(range(3, 13))


def test_a_sequence_goes_on_after_a_step_that_its_caller_gave_up(app, triton):
    app.step("running_sum", 1, 1, start=True)
    with triton.gate() as gate:
        app.hold(gate, "running_sum", inputs={"INPUT0": [2]}, sequence_id=1).context.cancel()
    assert app.step("running_sum", 1, 4, end=True) == 7


@compared
def test_a_decoupled_model_with_sequences(app, triton):
    config = (MODEL_FOLDER / "repeat/config.pbtxt").read_text() + sequence_batching("")
    if not triton.is_loaded("repeat_in_turn"):
        triton.add_model("repeat_in_turn", config)
    stream = app.stream()
    each_step = {"sequence_id": 1, "model_version": "1", "enable_empty_final_response": True}
    for count, flags in (2, {"sequence_start": True}), (0, {}), (1, {"sequence_end": True}):
        stream.send("repeat_in_turn", {"COUNT": [count]}, **each_step, **flags)
        assert [number(stream.take(), "INDEX") for _ in range(count)] == list(range(count))
        assert parameters(stream.take())["triton_final_response"]
    assert stream.finish() == []


def test_a_sequence_that_triton_forgot_gets_tritons_error(app):
    app.step("forgetful_sum", 5, 1, start=True)
    # The model has one slot, so this waits until Triton has forgotten the first.
    app.step("forgetful_sum", 6, 1, start=True, end=True)
    for _ in range(2):
        with fails("INVALID_ARGUMENT", "sequence 5", "START flag"):
            app.step("forgetful_sum", 5, 1)
    assert app.step("forgetful_sum", 5, 2, start=True, end=True) == 2


def test_a_sequence_that_is_left_to_tritons_idle_limit_is_forgotten(app, daemon):
    for sequence_id in 1, 2, 3:
        app.step("forgetful_sum", sequence_id, 1, start=True)
    wait_until(lambda: not session_of(daemon).get("sequences"), "the sequences to be forgotten")


def test_a_start_that_timed_out_does_not_hold_up_a_step_that_reads_the_same_bytes(app, daemon):
    five = [app.region().put("INPUT0", [5])]
    app.infer("running_sum", five, sequence_id=1, sequence_start=True)
    waiting = app.start("running_sum", five, sequence_id=2, sequence_start=True, client_timeout=1)
    with fails("DEADLINE_EXCEEDED"):
        waiting.result()
    assert number(app.infer("running_sum", five, sequence_id=1, sequence_end=True)) == 10
    assert app.step("running_sum", 2, 1, start=True, end=True) == 1


def test_an_id_with_a_nul_does_not_reach_anothers_sequence(app, spawn, daemon):
    app.step("running_sums", "lobby", 1, start=True)
    other = spawn(daemon)
    for padding in "", "x" * 130:
        with fails():
            other.step("running_sums", f"lobby\0{padding}", 100)
    assert app.step("running_sums", "lobby", 1, end=True) == 2


def test_two_processes_with_one_id_do_not_meet(app, spawn, daemon):
    other, third = spawn(daemon), spawn(daemon)
    for sequence_id in 1000, "lobby":
        app.step("running_sums", sequence_id, 1, start=True)
        other.step("running_sums", sequence_id, 100, start=True)
        # Either could be meant.
        with fails("INVALID_ARGUMENT", "START flag", sequence_id):
            third.step("running_sums", sequence_id, 10)
        assert app.step("running_sums", sequence_id, 1, end=True) == 2
        assert other.step("running_sums", sequence_id, 100, end=True) == 200


def test_an_id_that_the_model_sees_is_refused_to_a_second_process(app, spawn, daemon):
    app.step("adds_id", 1000, 1, start=True)
    with fails("ALREADY_EXISTS", "1000"):
        spawn(daemon).step("adds_id", 1000, 100, start=True)
    assert app.step("adds_id", 1000, 1, end=True) == 1002


def test_a_dead_holders_sequences_are_ended(app, spawn, daemon, triton):
    holder = spawn(daemon)
    holder.step("running_sum", 1, 5, start=True)
    with fails("INVALID_ARGUMENT"):  # The daemon must not take this for the shape of a step.
        holder.infer("running_sum", {"WRONG": [1]}, sequence_id=1, sequence_start=True)
    holder.call("start_stream", dict)
    flags = {"sequence_id": "streamed", "sequence_start": True}
    holder.call("async_stream_infer", "running_sums", [inline("INPUT0", [5])], **flags)
    wait_until(lambda: triton.journal("running_sums"), "the streamed start")
    assert session_of(daemon, holder.pid)["sequences"] == 2

    # The model has one slot, which Triton alone would keep for an hour.
    waiting = app.start("running_sum", {"INPUT0": [7]}, **flags, sequence_end=True)
    holder.kill()
    assert number(waiting.result()) == 7
    wait_until(lambda: not session_of(daemon, holder.pid), "the session to go")
    assert [step["end"] for step in triton.journal("running_sums")] == [False, True]
