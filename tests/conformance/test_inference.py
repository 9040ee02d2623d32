"""Right answers, by simple and by leased inference."""

import numpy as np
import pytest

from conformance.driver import refused
from conformance.tensors import DTYPES, ints, noise, same
from support import wait_until
from support.repository import identity_config

TWENTY_MB = 20_000_000
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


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
    counts = [3, 0, 70_000, 1]  # The third is above the limit for inline outputs.
    for count in counts:
        result = infer({"COUNT": ints(count)})
        assert same(result["BOXES"], np.arange(4 * count, dtype=np.float32).reshape(count, 4))
        assert same(result["LABELS"], np.arange(count, dtype=np.int32))
    assert len(triton.journal("detector")) == len(counts)


def test_the_leases_of_large_outputs_are_given_back(load, daemon):
    model, sent = load("identity_uint8"), noise(2 << 20)
    lease = model.make("lease", shapes={"INPUT0": sent.shape})
    for _ in range(6):
        assert same(model.infer({"INPUT0": sent})["OUTPUT0"], sent)
        assert same(lease.run({"INPUT0": sent})["OUTPUT0"], sent)
    wait_until(lambda: len(daemon.files()) < 6, "the outputs' leases to be given back")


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


def test_outputs_can_be_chosen(load):
    inputs = operands(5)
    result = load("simple").infer(inputs, outputs=["OUTPUT1"])
    assert result.keys() == {"OUTPUT1"}
    assert same(result["OUTPUT1"], inputs["INPUT0"] - inputs["INPUT1"])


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
