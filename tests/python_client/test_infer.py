"""`model.infer`: what a request can say, and what comes back."""

import numpy as np
import pytest

from python_client.helpers import MIB, ints, refused, step, time_out
from support.repository import identity_config

ROW = ints(16).reshape(1, 16)
PAIR = {"INPUT0": ROW, "INPUT1": np.ones_like(ROW)}


def test_outputs_can_be_chosen(model):
    simple = model("simple")
    result = simple.infer(PAIR)
    assert (result.model, result.version, list(result)) == ("simple", "1", ["OUTPUT0", "OUTPUT1"])
    assert list(simple.infer(PAIR, outputs=["OUTPUT1"])) == ["OUTPUT1"]
    assert list(simple.infer(PAIR, outputs="OUTPUT0")) == ["OUTPUT0"]
    assert list(simple.infer(PAIR, outputs=[])) == ["OUTPUT0", "OUTPUT1"]


def test_a_version_can_be_chosen(model):
    for version, answer in ((1, 5), ("2", 10), (None, 10)):
        assert model("versions", version=version).infer(step(5))["OUTPUT0"].item() == answer


def test_a_lease_can_classify(model):
    classifier, scores = model("classifier"), {"INPUT0": [0, 3, 1, 2]}
    with classifier.lease(classification={"OUTPUT0": 2}) as io:
        assert [top.split(b":")[2] for top in io.infer(scores)["OUTPUT0"]] == [b"bee", b"dog"]
    assert classifier.infer(scores)["OUTPUT0"].tolist() == [0, 3, 1, 2]


def test_options_reach_the_model_and_parameters_come_back(model):
    parameters = {"yes": True, "count": -5, "scale": 0.5, "text": "é", "numpy": np.int16(3)}
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    result = model("echo").infer(
        step(1),
        id="frame 7",
        priority=2,
        queue_timeout=30,
        parameters=parameters,
        traceparent=trace,
        tracestate="a=b",
    )
    seen = {"seen_id": "frame 7", "seen_priority": 2, "traceparent": trace, "tracestate": "a=b"}
    assert result.parameters == parameters | seen
    assert result.parameters["yes"] is True
    assert result.id == "frame 7"


def test_a_bound_that_is_too_small_gives_the_size_needed(model):
    detector = model("detector")
    for shapes in ({"BOXES": (100, 4)}, {"BOXES": (2, 4)}):
        with refused("OUTPUT_TOO_SMALL", "BOXES") as caught:
            detector.infer({"COUNT": [101]}, shapes=shapes)
        assert (caught.value.needed_byte_size, caught.value.outcome) == (101 * 16, "RAN")


def test_mistakes_name_their_cause_and_cost_nothing(model, triton):
    simple = model("simple")
    mistakes = [
        ({**PAIR, "INPUT2": ROW}, {}, "TENSOR_UNKNOWN", "INPUT2", "'INPUT0', 'INPUT1'"),
        ({"INPUT0": ROW}, {}, "TENSOR_MISMATCH", "INPUT1", "missing"),
        ({**PAIR, "INPUT1": ints(15)}, {}, "TENSOR_MISMATCH", "INPUT1", "16", "15"),
        ({**PAIR, "INPUT1": ints(MIB)}, {}, "TENSOR_MISMATCH", "INPUT1", "16", str(MIB)),
        ([ROW, ROW], {}, "INVALID_REQUEST", "dict"),
        (PAIR, {"outputs": ["SUM"]}, "TENSOR_UNKNOWN", "SUM", "OUTPUT0"),
        (PAIR, {"shapes": {"OUTPUT0": (1, -4)}}, "TENSOR_MISMATCH", "OUTPUT0", "-4"),
        (PAIR, {"out": {"OUTPUT0": ROW.copy()}}, "TENSOR_MISMATCH", "OUTPUT0", "lease"),
        (PAIR, {"timeout": "1s"}, "INVALID_REQUEST", "timeout", "seconds"),
        (PAIR, {"timeout": float("nan")}, "INVALID_REQUEST", "timeout"),
        (PAIR, {"priority": -1}, "INVALID_REQUEST", "priority"),
        (PAIR, {"id": 7}, "INVALID_REQUEST", "id", "text"),
        (PAIR, {"parameters": {"sizes": [1]}}, "INVALID_REQUEST", "sizes"),
        (PAIR, {"parameters": {"sequence_id": 1}}, "INVALID_REQUEST", "sequence_id"),
        (PAIR, {"headers": {"x-tenant": 7}}, "INVALID_REQUEST", "x-tenant", "text"),
        (PAIR, {"headers": ["x-tenant"]}, "INVALID_REQUEST", "headers", "dict"),
        (PAIR, {"memory": "gpu"}, "INVALID_REQUEST", "'gpu'", "'cuda'"),
    ]
    for inputs, options, *error in mistakes:
        with refused(*error) as caught:
            simple.infer(inputs, **options)
        assert caught.value.outcome == "NOT_RUN"
    with pytest.raises(TypeError, match="'timout'"):
        simple.infer(PAIR, timout=1)
    assert triton.journal("simple") == []
    np.testing.assert_array_equal(simple.infer(PAIR, timeout=float("inf"))["OUTPUT0"], ROW + 1)


def test_a_models_own_error_comes_in_its_words(model):
    with refused("MODEL_FAILED", "-1 is negative") as caught:
        model("moody").infer(step(-1))
    assert "-1 is negative" in caught.value.upstream_message
    assert caught.value.outcome == "RAN"


def test_errors_that_are_kept_keep_no_lease(client, model):
    identity, errors = model("identity_int32"), []
    for _ in range(3):
        with refused("OUTPUT_TOO_SMALL") as caught:
            identity.infer({"INPUT0": ints(5000)}, shapes={"OUTPUT0": [1]})
        errors.append(caught.value)
    assert [lease.pooled for lease in client.leases()] == [True]


def test_a_late_output_lands_in_no_newer_result(client, model, triton, wait_until):
    config = identity_config("INT32", [100_000], python=True)
    config += "instance_group { kind: KIND_CPU count: 2 }"
    slow, gate = model(triton.add_model("python_slow_and_large", config)), triton.gate()
    time_out(slow.infer, gate, {"INPUT0": ints(100_000)})
    with slow.lease() as io:
        io["INPUT0"][:] = 2
        newer = [io.infer()["OUTPUT0"], slow.infer({"INPUT0": io["INPUT0"].copy()})["OUTPUT0"]]
        gate.open()
        wait_until(lambda: not any(each.pins for each in client.status().leases), "it to settle")
        assert all((array == 2).all() for array in newer)


def test_the_room_for_outputs_follows_the_replies(client, model):
    identity = model("identity_int32")
    outputs = [identity.infer({"INPUT0": ints(MIB)})["OUTPUT0"] for _ in range(2)]
    assert [each.flags.owndata for each in outputs] == [True, False]
    del outputs
    for _ in range(12):
        identity.infer(step(1))
    client.trim()
    identity.infer(step(1))
    assert [each for each in client.leases() if each.state == "leased"] == []


def test_a_future_may_bring_the_type_that_a_reload_gave_an_input(model, triton):
    changing = model(triton.add_model("python_retyped", identity_config("INT32")))
    changing.infer(step(1))
    triton.add_model("python_retyped", identity_config("INT64"))
    assert changing.submit({"INPUT0": np.array([7])}).result()["OUTPUT0"].dtype == np.int64


def test_lists_are_converted_wrongly_for_one_future_at_most(model, triton):
    changing = model(triton.add_model("python_retyped", identity_config("INT32")))
    triton.add_model("python_retyped", identity_config("INT64"))
    changing.submit(step(1)).exception()
    assert changing.submit(step(1)).result()["OUTPUT0"].dtype == np.int64
