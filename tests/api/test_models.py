"""Asking about models, and changing them."""

import itertools
import json

import numpy as np
import pytest

from api.client import SECOND_US, refused
from api.routes import every_route
from api.tensors import assert_same
from differential import configs
from support import DEADLINE, wait_until
from support.repository import identity_config
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["simple_batch", "optional", "versions", "repeat", "running_sum", "shape_tensor"]

NUMBERS = itertools.count()
PATIENTLY = int(DEADLINE * SECOND_US)


@pytest.fixture
def model(triton):
    """A model of this test's own, not loaded, that returns four INT32."""
    name = f"scratch_{next(NUMBERS)}"
    triton.repository.write(name, identity_config("INT32", [4]))
    yield name
    triton.unload(name)


def describe(client, model, **fields):
    return client.call("DescribeModel", model=model, **fields).model


def shapes(tensors):
    return {tensor.name: list(tensor.shape) for tensor in tensors}


def listed(client, model):
    return [entry for entry in client.call("ListModels").models if entry.name == model]


def assert_returns(client, model, values, **fields):
    assert_same(client.infer(model, {"INPUT0": values}, **fields)["OUTPUT0"], values)


def test_a_description_has_the_tensors_as_requests_do(client):
    info = describe(client, "simple_batch")
    assert (info.name, list(info.versions), info.platform) == ("simple_batch", ["1"], "python")
    assert (info.max_batch_size, info.decoupled, info.stateful) == (8, False, False)
    assert shapes(info.inputs) == {"INPUT0": [-1, 16], "INPUT1": [-1, 16]}
    assert shapes(info.outputs) == {"OUTPUT0": [-1, 16], "OUTPUT1": [-1, 16]}
    assert {it.datatype for it in (*info.inputs, *info.outputs)} == {pb.DATA_TYPE_INT32}
    assert info.revision != 0


def test_a_description_says_what_is_special(client):
    assert describe(client, "repeat").decoupled
    assert describe(client, "running_sum").stateful
    assert list(describe(client, "versions").versions) == ["1", "2"]
    assert [it.optional for it in describe(client, "optional").inputs] == [False, True]
    inputs = describe(client, "shape_tensor").inputs
    assert [it.is_shape_tensor for it in inputs] == [False, True]
    assert shapes(inputs) == {"INPUT0": [-1, -1], "SHAPE": [2]}


@pytest.mark.parametrize(
    ("batcher", "stateful"),
    [("", False), ("sequence_batching {}", True)],
    ids=["plain", "sequences"],
)
def test_an_ensemble_is_stateful_if_a_step_is(client, triton, batcher, stateful):
    model = configs.Model(f"step_{next(NUMBERS)}", "", batcher)
    for _ in range(3):
        triton.add_model(model.name, model.text())
        assert describe(client, model.name).stateful == stateful
        model = configs.ensemble_over(model)


def test_the_configuration_is_whole(client):
    config = json.loads(client.call("DescribeModel", model="echo").config_json)
    assert config["backend"] == "echo"
    assert int(config["dynamic_batching"]["priority_levels"]) == 3
    assert config["instance_group"][0]["kind"] == "KIND_CPU"


def test_what_is_not_loaded_is_unavailable(client, model):
    for name, version in (model, ""), ("nothing", ""), ("versions", "3"):
        for method in "DescribeModel", "GetModelStatistics":
            with refused("MODEL_UNAVAILABLE", name):
                client.call(method, model=name, version=version)
        answer = client.call("Ready", model=name, version=version)
        assert (answer.ready, answer.obstacle.reason) == (False, pb.REASON_MODEL_UNAVAILABLE)


def test_the_list_has_every_model_and_version_in_order(client, model):
    entries = client.call("ListModels").models
    keys = [(entry.name, entry.version) for entry in entries]
    assert keys == sorted(keys)
    assert [(it.version, it.ready, it.state) for it in listed(client, "versions")] == [
        ("1", True, "READY"),
        ("2", True, "READY"),
    ]
    assert listed(client, model) == [pb.ModelEntry(name=model)]


def test_statistics_are_tritons_own(client, triton, model):
    triton.load(model)
    for _ in range(3):
        assert_returns(client, model, [1] * 4)

    def statistics(**fields):
        return json.loads(client.call("GetModelStatistics", **fields).statistics_json)[
            "model_stats"
        ]

    assert [it["name"] for it in statistics(model=model)] == [model]
    assert {model, "echo"} <= {it["name"] for it in statistics()}
    assert [it["version"] for it in statistics(model="versions", version="1")] == ["1"]


def test_statistics_count_inferences(client):
    def count():
        answer = client.call("GetModelStatistics", model="optional")
        return json.loads(answer.statistics_json)["model_stats"][0]["inference_count"]

    before = int(count())
    client.infer("optional", {"INPUT0": [1] * 4})
    wait_until(lambda: int(count()) == before + 1)


def test_ready_answers_at_once_or_waits_for_a_model(client, triton, model):
    assert client.call("Ready") == pb.ReadyResponse(ready=True)
    assert client.call("Ready", model="versions", version="1").ready
    patient = client.start("Ready", model=model, wait_us=PATIENTLY)
    assert not client.call("Ready", model=model, wait_us=50_000).ready
    triton.load(model)
    assert patient.result().ready


@every_route
def test_a_model_can_be_loaded_and_unloaded(client, model):
    with refused("MODEL_UNAVAILABLE"):
        assert_returns(client, model, [1] * 4)
    client.call("LoadModel", model=model)
    assert_returns(client, model, [1] * 4)

    client.call("UnloadModel", model=model)
    with refused("MODEL_UNAVAILABLE", model) as error:
        assert_returns(client, model, [1] * 4)
    assert error.outcome == pb.OUTCOME_NOT_RUN
    wait_until(lambda: listed(client, model)[0].state == "UNAVAILABLE")
    assert listed(client, model)[0].reason == "unloaded"


@every_route
def test_a_model_unloaded_behind_the_daemons_back_is_unavailable(client, triton, model):
    triton.load(model)
    lease = client.lease()
    client.infer(model, **lease.io(1))
    triton.unload(model)
    with refused("MODEL_UNAVAILABLE", model):
        client.infer(model, **lease.io(2))
    assert not client.call("Ready", model=model).ready
    triton.load(model)
    assert_same(client.infer(model, **lease.io(3))["OUTPUT0"], [3] * 4)
    assert client.status().counters.registrations == 1


def test_unloading_can_take_an_ensembles_steps_along(client, triton, model):
    outer = f"{model}_ensemble"
    steps = f"""ensemble_scheduling {{ step {{
        model_name: "{model}" model_version: -1
        input_map {{ key: "INPUT0" value: "INPUT0" }}
        output_map {{ key: "OUTPUT0" value: "OUTPUT0" }}
    }} }}"""
    config = identity_config("INT32", [4]).replace('backend: "echo"', 'platform: "ensemble"')
    triton.repository.write(outer, config + steps)
    client.call("LoadModel", model=outer)
    assert triton.is_loaded(model)
    client.call("UnloadModel", model=outer, unload_dependents=True)
    wait_until(lambda: not triton.is_loaded(model))


def test_a_load_that_fails_comes_in_tritons_words(client, model):
    with refused("UPSTREAM_REJECTED", "nothing") as error:
        client.call("LoadModel", model="nothing")
    assert "failed to load" in error.upstream_message
    with refused("UPSTREAM_REJECTED"):
        client.call("LoadModel", model=model, config_json='{"max_batch_size": "many"}')
    for method in "LoadModel", "UnloadModel", "DescribeModel":
        with refused("INVALID_REQUEST"):
            client.call(method)


@every_route
def test_a_configuration_can_be_edited_and_loaded(client, model):
    client.call("LoadModel", model=model)
    before = client.call("DescribeModel", model=model)
    config = json.loads(before.config_json)
    client.call("LoadModel", model=model, config_json=json.dumps(config))
    assert describe(client, model).revision == before.model.revision

    config["input"][0]["dims"] = config["output"][0]["dims"] = [2]
    client.call("LoadModel", model=model, config_json=json.dumps(config))
    with refused("MODEL_CHANGED", model):
        assert_returns(client, model, [1] * 4, model_revision=before.model.revision)
    assert_returns(client, model, [1, 2])
    assert describe(client, model).revision != before.model.revision


@every_route
class TestReloadedBehindTheDaemonsBack:
    @pytest.fixture
    def old_revision(self, client, triton, model):
        triton.load(model)
        assert_returns(client, model, [1] * 4)
        revision = describe(client, model).revision
        triton.add_model(model, identity_config("FP32", [2]))
        return revision

    def test_a_request_for_the_new_tensors_works(self, client, model, old_revision):
        values = np.array([1.5, 2.5], np.float32)
        assert_returns(client, model, values)
        assert describe(client, model).revision != old_revision

    def test_a_request_for_the_old_revision_is_told(self, client, model, old_revision):
        with refused("MODEL_CHANGED", model) as error:
            assert_returns(client, model, [1] * 4, model_revision=old_revision)
        assert error.outcome == pb.OUTCOME_NOT_RUN

    def test_a_request_for_the_old_tensors_is_a_mismatch(self, client, model, old_revision):
        with refused("TENSOR_MISMATCH", "INPUT0"):
            assert_returns(client, model, [1] * 4)

    def test_a_layout_has_the_new_tensors(self, client, model, old_revision):
        layout = client.call("Lease", layout={"model": model}).layout
        assert shapes(layout.inputs) == {"INPUT0": [2]}
        assert layout.model_revision != old_revision

    def test_a_plan_soon_has_the_new_tensors(self, client, model, old_revision):
        def planned():
            return shapes(client.call("PlanLayout", layout={"model": model}).layout.inputs)

        wait_until(lambda: planned() == {"INPUT0": [2]})


def test_trace_settings_can_be_read_set_and_cleared(make_triton, make_daemon, connect, tmp_path):
    tracing = [f"--trace-config=triton,file={tmp_path}/trace", "--trace-config=rate=500"]
    client = connect(make_daemon(make_triton(["echo"], args=tracing)))

    def rate(method, **fields):
        return list(client.call(method, **fields).settings["trace_rate"].values)

    def rate_of(*values):
        return {"trace_rate": pb.TraceSetting(values=values)}

    assert rate("UpdateTraceSettings", model="echo", settings=rate_of("7")) == ["7"]
    assert [rate("GetTraceSettings"), rate("GetTraceSettings", model="echo")] == [["500"], ["7"]]
    assert rate("UpdateTraceSettings", settings=rate_of("9")) == ["9"]
    assert rate("UpdateTraceSettings", model="echo", settings=rate_of()) == ["9"]
    with refused("UPSTREAM_REJECTED"):
        client.call("UpdateTraceSettings", settings=rate_of("often"))
