"""Right answers, by simple and by leased inference."""

import numpy as np
import pytest

from conformance.checks import assert_echoes
from conformance.driver import refused
from conformance.tensors import DTYPES, four, ints, noise, same
from support.repository import identity_config

TWENTY_MB = 20_000_000
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
INTEGERS = {"INPUT0": np.arange(600, dtype=np.int32)}
FRACTIONS = {"INPUT0": np.arange(600, dtype=np.float32) / 4}
DECLARES_LESS = """
    backend: "python" default_model_filename: "identity.py"
    input { name: "INPUT0" data_type: TYPE_FP32 dims: [30, 1, 37] }
    output { name: "OUTPUT0" data_type: TYPE_FP32 dims: [1, 37] }
"""


def operands(start):
    first = np.arange(start, start + 16, dtype=np.int32).reshape(1, 16)
    return {"INPUT0": first, "INPUT1": first[:, ::-1] * -3}


def assert_sum_and_difference(result, inputs):
    assert result.keys() == {"OUTPUT0", "OUTPUT1"}
    assert same(result["OUTPUT0"], inputs["INPUT0"] + inputs["INPUT1"])
    assert same(result["OUTPUT1"], inputs["INPUT0"] - inputs["INPUT1"])


def test_a_model_is_described(load):
    batching = load("image_sum").call("describe")
    assert batching["inputs"] == [{"name": "IMAGES", "datatype": "UINT8", "shape": [-1, -1, -1, 3]}]
    assert batching["outputs"] == [{"name": "SUM", "datatype": "INT64", "shape": [-1, 1]}]
    assert batching["max_batch_size"] == 32

    descriptions = [batching, *(load(name).call("describe") for name in ("repeat", "sees_text_id"))]
    assert [bool(each.get("decoupled")) for each in descriptions] == [False, True, False]
    assert [bool(each.get("stateful")) for each in descriptions] == [False, False, True]


def test_simple_inference_is_right(load):
    model = load("simple")
    for start in (0, -100, 2**20):
        assert_sum_and_difference(model.infer(operands(start)), operands(start))


def test_leased_inference_is_right_and_stays_in_one_lease(load, daemon):
    lease = load("simple").make("lease")
    (file,) = daemon.files()
    for start in (0, -100, 2**20):
        inputs = operands(start)
        result = lease.run(inputs)
        assert_sum_and_difference(result, inputs)
        assert daemon.files() == [file]
        assert all(array.tobytes() in file.read_bytes() for array in (inputs | result).values())


def test_a_lease_serves_smaller_shapes(load):
    lease = load("image_sum").make("lease", shapes={"IMAGES": [4, 6, 5, 3]})
    for shape in [(4, 6, 5, 3), (2, 3, 1, 3), (3, 6, 5, 3)]:
        images = noise(np.prod(shape)).reshape(shape)
        sums = images.sum(axis=(1, 2, 3), dtype=np.int64).reshape(-1, 1)
        assert same(lease.run({"IMAGES": images})["SUM"], sums)


def test_every_type_of_number_comes_back_unchanged(load):
    numbers = np.array([0, 1, -1, 0.5, 100, -(2.0**14)])
    for datatype, dtype in DTYPES.items():
        if datatype == "BYTES":
            continue
        if datatype == "BF16":
            sent = noise(12).view(dtype)
        else:
            sent = (numbers if dtype.kind == "f" else numbers.astype(int)).astype(dtype)
        model = load(f"identity_{datatype.lower()}")
        assert same(model.infer({"INPUT0": sent})["OUTPUT0"], sent), datatype


def test_a_tensor_may_have_no_elements(load):
    assert same(load("identity_int32").infer({"INPUT0": ints()})["OUTPUT0"], ints())


def test_20_mb_go_there_and_back(load):
    model, sent = load("identity_uint8"), noise(TWENTY_MB)
    assert same(model.infer({"INPUT0": sent})["OUTPUT0"], sent)

    lease = model.make("lease", shapes={"INPUT0": [TWENTY_MB], "OUTPUT0": [TWENTY_MB]})
    assert same(lease.run({"INPUT0": sent[::-1]})["OUTPUT0"], sent[::-1])


def test_strings_come_back_unchanged(load):
    model = load("identity_bytes")
    bounded = model.make("lease", shapes={"INPUT0": [5]}, byte_sizes={"INPUT0": 1 << 17})
    for strings in [["plain", "", "naïve 猫 🐈", "nul\0inside\0", "long" * 20_000], ["one"]]:
        sent = np.array(strings, object)
        assert same(model.infer({"INPUT0": sent})["OUTPUT0"], sent)
        assert same(bounded.run({"INPUT0": sent})["OUTPUT0"], sent)


@pytest.mark.parametrize("leased", [False, True], ids=["simple", "leased"])
def test_an_output_of_unknown_size_needs_no_bound_and_one_run(load, triton, leased):
    model = load("detector")
    infer = model.make("lease").run if leased else model.infer
    counts = [3, 0, 70_000, 1]
    for count in counts:
        result = infer({"COUNT": ints(count)})
        assert same(result["BOXES"], np.arange(4 * count, dtype=np.float32).reshape(count, 4))
        assert same(result["LABELS"], np.arange(count, dtype=np.int32))
    assert len(triton.journal("detector")) == len(counts)


@pytest.mark.parametrize("leased", [False, True], ids=["simple", "leased"])
def test_options_reach_the_model(load, leased):
    model = load("echo")
    infer = model.make("lease", shapes={"INPUT0": [1]}).run if leased else model.infer
    parameters = {"flag": True, "count": -7, "ratio": 0.25, "text": "é"}
    result = infer(
        {"INPUT0": ints(1)},
        request_id="frame-7",
        priority=3,
        traceparent=TRACEPARENT,
        parameters=parameters,
        timeout_ms=60_000,
    )
    expected = parameters | {"seen_id": "frame-7", "seen_priority": 3, "traceparent": TRACEPARENT}
    assert {name: result.parameters.get(name) for name in expected} == expected
    assert result.parameters["flag"] is True
    assert result.request_id == "frame-7"


def test_headers_reach_triton(load):
    model = load("echo")
    lease, headers = model.make("lease", shapes={"INPUT0": [4]}), {"x-tenant": "blue"}
    for infer in (model.infer, lease.run):
        assert infer(four(1), headers=headers).parameters["x-tenant"] == "blue"
        assert "x-tenant" not in infer(four(1)).parameters
    (part,) = model.make("stream", inputs=four(1), options={"headers": headers}).parts()
    assert part.parameters["x-tenant"] == "blue"


@pytest.mark.parametrize("leased", [False, True], ids=["simple", "leased"])
def test_an_output_that_breaks_its_declaration_is_returned(client, triton, leased):
    model = client.model(triton.add_model("declares_less", DECLARES_LESS))
    infer = model.make("lease").run if leased else model.infer
    for start in range(3):
        frames = np.arange(start, start + 30 * 37, dtype=np.float32).reshape(30, 1, 37)
        assert_echoes(infer, {"INPUT0": frames})


@pytest.mark.parametrize("leased", [False, True], ids=["simple", "leased"])
def test_an_output_that_was_left_out_is_absent(load, leased):
    model = load("moody")
    infer = model.make("lease").run if leased else model.infer
    for value in (1, 2, 3, 3, 4):
        result = {name: array.item() for name, array in infer({"INPUT0": ints(value)}).items()}
        assert result == {"OUTPUT0": value} | ({"ODD": value} if value % 2 else {})


def test_an_optional_input_may_be_left_out(load):
    model = load("optional")
    assert_echoes(model.infer, four(3))
    assert same(model.infer(four(3) | {"INPUT1": ints(1, 2, 3, 4)})["OUTPUT0"], ints(4, 5, 6, 7))


def test_names_may_be_odd_and_shared_by_an_input_and_an_output(load):
    model, shared = load("odd_names"), 'same "name" é'
    inputs = {"INPUT/image:0": ints(1, 2, 3, 4), shared: ints(5, 6, 7, 8)}
    for infer in (model.infer, model.make("lease").run):
        result = infer(inputs)
        assert same(result["OUTPUT/image:0"], ints(1, 2, 3, 4))
        assert same(result[shared], ints(5, 6, 7, 8))


def test_a_shape_tensor_has_no_batch_dimension(load):
    model, sent = load("shape_tensor"), np.ones((3, 500), np.float32)
    for infer in (model.infer, model.make("lease", shapes={"INPUT0": [4, 500]}).run):
        result = infer({"INPUT0": sent, "SHAPE": ints(7, 9)})
        assert same(result["OUTPUT0"], sent)
        assert result.parameters["seen_shape"] == 7


def test_an_ensemble_is_right(load):
    inputs = operands(5)
    assert same(load("ensemble").infer(inputs)["OUTPUT0"], 2 * inputs["INPUT0"])


def test_outputs_can_be_chosen(load):
    inputs = operands(5)
    result = load("simple").infer(inputs, outputs=["OUTPUT1"])
    assert result.keys() == {"OUTPUT1"}
    assert same(result["OUTPUT1"], inputs["INPUT0"] - inputs["INPUT1"])


def test_the_top_classes_come_as_strings(load):
    model, scores = load("classifier"), {"INPUT0": np.array([1, 2, 9, 3], np.float32)}
    result = model.infer(scores, classification={"OUTPUT0": 2})
    assert result["OUTPUT0"].tolist() == ["9.000000:2:cat", "3.000000:3:dog"]
    assert_echoes(model.infer, scores)


def test_a_version_can_be_chosen(load):
    for version in (1, 2):
        model = load("versions", version=str(version))
        for infer in (model.infer, model.make("lease").run):
            result = infer({"INPUT0": ints(21)})
            assert (result.version, result["OUTPUT0"].item()) == (str(version), 21 * version)


def test_a_model_reloaded_with_other_shapes_is_noticed(client, triton):
    short, long = np.arange(600, dtype=np.int32), np.arange(900, dtype=np.int32)
    model = client.model(triton.add_model("reloaded", identity_config("INT32", short.shape)))
    lease = model.make("lease")
    assert same(model.infer({"INPUT0": short})["OUTPUT0"], short)

    triton.add_model("reloaded", identity_config("INT32", long.shape))
    assert same(model.infer({"INPUT0": long})["OUTPUT0"], long)
    with refused("MODEL_CHANGED"):
        lease.run({"INPUT0": short})


def test_a_model_reloaded_with_another_type_is_noticed(client, triton):
    model = client.model(triton.add_model("reloaded", identity_config("INT32", [600])))
    assert_echoes(model.infer, INTEGERS)
    triton.add_model("reloaded", identity_config("FP32", [600]))
    assert_echoes(model.infer, FRACTIONS)


def test_a_pool_follows_a_reloaded_model(client, triton):
    model = client.model(triton.add_model("reloaded", identity_config("INT32", [600])))
    idle, busy = model.make("pool", size=1), model.make("pool", size=1)
    outdated = busy.make("acquire")
    triton.add_model("reloaded", identity_config("FP32", [600]))
    with refused("MODEL_CHANGED"):
        outdated.run(INTEGERS)
    outdated.close()
    assert_echoes(busy.make("acquire").run, FRACTIONS)
    assert_echoes(idle.make("acquire").run, FRACTIONS)
    assert_echoes(model.make("lease").run, FRACTIONS)
