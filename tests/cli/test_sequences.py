"""`infer` on stateful models."""

import pytest


def ensemble_of(triton, model):
    triton.load(model)
    config = f"""
        platform: "ensemble"
        input {{ name: "INPUT0" data_type: TYPE_INT32 dims: [1] }}
        output {{ name: "OUTPUT0" data_type: TYPE_INT32 dims: [1] }}
        ensemble_scheduling {{
          step {{
            model_name: "{model}"
            model_version: -1
            input_map {{ key: "INPUT0" value: "INPUT0" }}
            output_map {{ key: "OUTPUT0" value: "OUTPUT0" }}
          }}
        }}"""
    return triton.add_model(f"around_{model}", config)


@pytest.fixture
def step(outputs):
    def step(model, value, *flags):
        return outputs(model, {"INPUT0": str(value)}, *flags)["OUTPUT0"].item()

    return step


@pytest.mark.parametrize("ensembles", [0, 1, 2])
def test_a_stateful_model_gets_a_sequence_of_one_step(step, triton, ensembles):
    model = "running_sum"
    for _ in range(ensembles):
        model = ensemble_of(triton, model)
    assert [step(model, 5), step(model, 7)] == [5, 7]
    steps = triton.journal("running_sum")
    assert [(step["start"], step["end"]) for step in steps] == [(True, True)] * 2


def test_an_ensemble_without_state_gets_no_sequence(step, triton):
    assert step(ensemble_of(triton, "moody"), 5) == 5
    assert [request["sequence"] for request in triton.journal("moody")] == [0]


@pytest.mark.parametrize("in_ensemble", [False, True])
def test_successive_commands_continue_their_own_sequence(step, triton, in_ensemble):
    model = ensemble_of(triton, "running_sums") if in_ensemble else "running_sums"
    assert step(model, 1, "--sequence", "7", "--start") == 1
    assert step(model, 10, "--sequence", "8", "--start") == 10
    assert step(model, 2, "--sequence", "7") == 3
    assert step(model, 20, "--sequence", "8", "--end") == 30
    assert step(model, 4, "--sequence", "7", "--end") == 7


@pytest.mark.parametrize("sent", [7, 2**64 - 1, "007", "visitor-7", str(2**64)])
def test_an_id_is_a_number_or_text(step, triton, sent):
    step("running_sums", 1, "--sequence", str(sent), "--start", "--end")
    assert [request["sequence"] for request in triton.journal("running_sums")] == [sent]


def test_digits_are_text_to_a_model_that_takes_text_ids(step, triton):
    for model in ("sees_text_id", ensemble_of(triton, "sees_text_id")):
        assert step(model, 5, "--sequence", "7", "--start", "--end") == 5


def test_a_step_after_the_end_is_told_to_start(step, infer):
    step("running_sums", 1, "--sequence", "7", "--start", "--end")
    result = infer("running_sums", {"INPUT0": "2"}, "--sequence", "7")
    assert (result.returncode, result.stdout) == (1, "")
    assert "sequence 7" in result.stderr
    assert "Use --start" in result.stderr
