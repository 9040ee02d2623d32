"""Health, metadata, statistics and control answer through the daemon as Triton itself does."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from dropin.app import fails, number
from dropin.transcript import compared
from support import wait_until
from support.repository import ECHO_BACKEND, identity_config
from support.triton import triton_is_at_least

MODELS = ["versions", "repeat", "running_sum", "classifier", "simple", "ensemble"]


@pytest.fixture
def routes():
    return ["http"]


def assert_not_ready(app, model, version=""):
    """Triton 2.71 can answer NOT_FOUND where 2.51 says no."""
    try:
        assert not app.client.is_model_ready(model, version)
    except InferenceServerException as error:
        if not triton_is_at_least(2, 52) or error.status() != "StatusCode.NOT_FOUND":
            raise


@compared
def test_health(app):
    assert app.client.is_server_live()
    assert app.client.is_server_ready()
    assert app.client.is_model_ready("echo")
    assert app.client.is_model_ready("versions", "2")
    for model, version in ("versions", "3"), ("nothing", ""), ("", ""):
        assert_not_ready(app, model, version)
    with fails("INVALID_ARGUMENT"):
        app.client.is_model_ready("versions", "latest")


@compared
def test_metadata_and_configuration(app):
    assert "system_shared_memory" in app.client.get_server_metadata().extensions
    for model in MODELS:
        assert app.client.get_model_metadata(model).name == model
        assert app.client.get_model_config(model).config.name == model
    assert app.client.get_model_metadata("versions", "1").versions == ["1"]
    for ask in app.client.get_model_metadata, app.client.get_model_config:
        for model, version in ("nothing", ""), ("versions", "3"), ("echo", "one"), ("", ""):
            with fails():
                ask(model, version)


@compared
def test_the_repository_index(app):
    states = {model.name: model.state for model in app.client.get_model_repository_index().models}
    assert states["echo"] == "READY"
    assert "identity_fp64" in states


def test_statistics_are_tritons(app, triton):
    def theirs():
        return triton.call("models/versions/versions/2/stats")["model_stats"][0]["inference_count"]

    before = theirs()
    app.infer("versions", {"INPUT0": [1]}, model_version="2")
    wait_until(lambda: theirs() > before, "Triton to count the request, which it does last")
    (ours,) = app.client.get_inference_statistics("versions", "2").model_stats
    assert ours.inference_count == before + 1


@compared
def test_statistics(app):
    assert len(app.client.get_inference_statistics("classifier").model_stats) == 1
    with fails():
        app.client.get_inference_statistics("nothing")


@compared
def test_loading_and_unloading(app):
    def config(datatype):
        tensor = {"data_type": datatype, "dims": [1]}
        return json.dumps(
            {
                "backend": "echo",
                "input": [{"name": "INPUT0", **tensor}],
                "output": [{"name": "OUTPUT0", **tensor}],
                "instance_group": [{"kind": "KIND_CPU"}],
            }
        )

    uploads = {"file:1/libtriton_echo.so": ECHO_BACKEND.read_bytes()}
    app.client.load_model("uploaded", config=config("TYPE_FP32"), files=uploads)
    with fails("INVALID_ARGUMENT", "FP32"):
        app.infer("uploaded", {"INPUT0": [7]})
    app.client.load_model("uploaded", config=config("TYPE_INT32"), files=uploads)
    assert number(app.infer("uploaded", {"INPUT0": [7]})) == 7

    app.client.unload_model("uploaded", unload_dependents=True)
    assert_not_ready(app, "uploaded")
    with fails(None, "uploaded"):
        app.infer("uploaded", {"INPUT0": [7]})
    with fails(None, "nothing"):
        app.client.load_model("nothing")
    with fails():
        app.client.load_model("echo", config="{not json")


@compared
def test_a_model_that_changes_behind_the_daemons_back(app, triton):
    triton.add_model("changing", identity_config("INT8"))
    triton.unload("changing")
    with fails("NOT_FOUND"):
        app.infer("changing", {"INPUT0": [7]})
    region = app.region()
    for datatype, values in ("INT32", np.int32([7])), ("FP64", np.float64([7, 8])):
        triton.add_model("changing", identity_config(datatype))
        app.infer("changing", [region.put("INPUT0", values)], [region.room("OUTPUT0", 64, 64)])
        assert region.holds(values, 64)
    triton.unload("changing")


@compared
def test_trace_settings(app):
    def rate(model=""):
        return app.client.get_trace_settings(model).settings["trace_rate"].value

    usual = rate()
    app.client.update_trace_settings("echo", {"trace_rate": "7"})
    assert (rate("echo"), rate()) == (["7"], usual)
    app.client.update_trace_settings("echo", {"trace_rate": None})
    assert rate("echo") == usual
    with fails():
        app.client.update_trace_settings("echo", {"trace_rate": "often"})
    with fails():
        app.client.get_trace_settings("nothing")


@compared
def test_log_settings(app):
    def logs_info():
        return app.client.get_log_settings().settings["log_info"].bool_param

    app.client.update_log_settings({"log_info": False})
    assert not logs_info()
    app.client.update_log_settings({"log_info": True})
    assert logs_info()
    with fails():
        app.client.update_log_settings({"log_format": "fancy"})


@compared
def test_cuda_status_and_unregister_succeed_without_a_gpu(app):
    assert not app.client.get_cuda_shared_memory_status().regions
    app.client.unregister_cuda_shared_memory()
    app.client.unregister_cuda_shared_memory("nothing")
    with fails("NOT_FOUND", "'nothing'"):
        app.client.get_cuda_shared_memory_status("nothing")
