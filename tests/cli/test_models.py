import json
import re

import pytest

from support.repository import identity_config


def test_the_list_tells_loaded_models_from_the_rest(daemon, triton):
    triton.load("versions")
    triton.repository.write("never_loaded", 'backend: "echo"')
    result = daemon.run("models")
    assert result.returncode == 0
    rows = [re.split(r"  +", line) for line in result.stdout.splitlines()]
    assert rows[0] == ["MODEL", "VERSION", "STATE"]
    assert ["versions", "1", "READY"] in rows
    assert ["versions", "2", "READY"] in rows
    assert ["never_loaded", "-", "NOT LOADED"] in rows

    listed = json.loads(daemon.run("models", "--json").stdout)["models"]
    assert [model["name"] for model in listed] == [row[0] for row in rows[1:]]


def test_a_model_is_described_with_its_tensors(daemon, triton):
    triton.load("repeat")
    assert daemon.run("models", "repeat").stdout.splitlines() == [
        "model      repeat",
        "versions   1",
        "platform   python",
        "decoupled  answers a request any number of times",
        "",
        "INPUT    TYPE   SHAPE",
        "COUNT    INT32  [1]",
        "SIZE     INT32  [1]    optional",
        "FAIL_AT  INT32  [1]    optional",
        "",
        "OUTPUT   TYPE   SHAPE",
        "INDEX    INT32  [1]",
        "PAYLOAD  UINT8  [-1]",
    ]


def test_json_has_the_configuration_as_an_object(daemon, triton):
    triton.load("scalar")
    described = json.loads(daemon.run("models", "scalar", "--json").stdout)
    assert described["model"]["inputs"][0]["shape"] == [-1, 1]
    assert described["config"]["max_batch_size"] == 8


def test_an_unknown_model_or_version_is_named(daemon, triton):
    triton.load("versions")
    for arguments in (["nonesuch"], ["versions", "--model-version", "37"]):
        result = daemon.run("models", *arguments)
        assert (result.returncode, result.stdout) == (1, "")
        assert arguments[-1] in result.stderr


def test_without_triton_the_cause_is_given(make_daemon, no_triton):
    result = make_daemon(no_triton).run("models")
    assert (result.returncode, result.stdout) == (1, "")
    assert no_triton in result.stderr


def test_a_model_is_loaded_and_unloaded(daemon, triton, wait_until):
    triton.repository.write("on_demand", identity_config("INT32", [1]))
    result = daemon.run("load", "on_demand", "--timeout", "1m")
    assert (result.returncode, result.stdout) == (0, "loaded on_demand\n")
    assert daemon.run("infer", "on_demand", "INPUT0=1").returncode == 0

    result = daemon.run("unload", "on_demand")
    assert (result.returncode, result.stdout) == (0, "unloading on_demand\n")
    wait_until(lambda: not triton.is_loaded("on_demand"))


@pytest.mark.parametrize(
    ("command", "cause"), [("load", "'simpel'"), ("unload", "'simpel'. Did you mean 'simple'?")]
)
def test_a_mistyped_model_is_neither_loaded_nor_unloaded(daemon, triton, command, cause):
    triton.load("simple")
    result = daemon.run(command, "simpel")
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr
