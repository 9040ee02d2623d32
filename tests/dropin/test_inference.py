"""Unary inference with inline tensors, compared with Triton's own answers."""

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferRequestedOutput, InferResult
from tritonclient.grpc import service_pb2 as wire

from api.tensors import DTYPES, assert_same, strings
from dropin.app import as_inputs, fails, message, number, parameters
from dropin.memory import MIB, describe, inline
from dropin.transcript import compared
from support.repository import DATATYPES

MODELS = [
    *(f"identity_{datatype.lower()}" for datatype in DATATYPES),
    *("simple", "ensemble", "versions", "moody", "slow", "repeat"),
    *("classifier", "odd_names", "scalar", "shape_tensor"),
]
ROW = np.arange(16, dtype=np.int32).reshape(1, 16)
TYPED_CONTENTS = {
    "BOOL": ("bool_contents", [True, False]),
    "INT8": ("int_contents", [-128, 127]),
    "INT16": ("int_contents", [-300, 300]),
    "INT32": ("int_contents", [-(2**31), 7]),
    "INT64": ("int64_contents", [-(2**63), 7]),
    "UINT8": ("uint_contents", [0, 255]),
    "UINT16": ("uint_contents", [0, 65535]),
    "UINT32": ("uint_contents", [0, 2**32 - 1]),
    "UINT64": ("uint64_contents", [0, 2**64 - 1]),
    "FP32": ("fp32_contents", [0.5, -2.0]),
    "FP64": ("fp64_contents", [0.1, -1e300]),
    "BYTES": ("bytes_contents", [b"", b"\xff\0text"]),
}


def typed(datatype, field, values, shape=(2,)):
    tensor = {"name": "INPUT0", "datatype": datatype, "shape": shape, "contents": {field: values}}
    return wire.ModelInferRequest(model_name=f"identity_{datatype.lower()}", inputs=[tensor])


@compared
def test_every_datatype_as_raw_contents(app):
    for dtype in DTYPES.values():
        is_text = dtype == np.dtype(object)
        values = strings(b"", "é".encode(), b"\0\xff") if is_text else np.arange(3).astype(dtype)
        model = f"identity_{describe('', values).datatype().lower()}"
        assert_same(app.infer(model, {"INPUT0": values}).as_numpy("OUTPUT0"), values)
        assert app.infer(model, {"INPUT0": values[:0]}).get_output("OUTPUT0").shape == [0]


@compared
def test_every_datatype_as_typed_contents(app):
    for datatype, (field, values) in TYPED_CONTENTS.items():
        response = app.stub.ModelInfer(typed(datatype, field, values))
        assert InferResult(response).as_numpy("OUTPUT0").tolist() == values


@compared
def test_typed_contents_that_do_not_fit(app):
    mixed = typed("INT32", "int_contents", [1, 2])
    mixed.raw_input_contents.append(bytes(8))
    for request in (
        typed("INT32", "fp32_contents", [1, 2]),
        typed("INT32", "int_contents", [1, 2, 3]),
        typed("FP16", "fp32_contents", [1, 2]),
        typed("BYTES", "bytes_contents", [b"one"]),
        mixed,
    ):
        with fails("INVALID_ARGUMENT"):
            app.stub.ModelInfer(request)


@compared
def test_choosing_outputs_and_versions(app):
    both = {"INPUT0": ROW, "INPUT1": ROW}
    assert_same(app.infer("simple", both).as_numpy("OUTPUT0"), 2 * ROW)
    second = [InferRequestedOutput("OUTPUT1")]
    assert_same(app.infer("ensemble", both, second).as_numpy("OUTPUT1"), 2 * ROW)
    assert app.infer("simple", both, second).as_numpy("OUTPUT0") is None
    assert app.infer("moody", {"INPUT0": [2]}).as_numpy("ODD") is None
    for version, product in ("1", 3), ("2", 6), ("", 6), ("01", 3), ("1x0", 3):
        assert number(app.infer("versions", {"INPUT0": [3]}, model_version=version)) == product


@compared
def test_unusual_models(app, triton):
    names = {"INPUT/image:0": [1] * 4, 'same "name" é': [2] * 4}
    assert_same(app.infer("odd_names", names).as_numpy('same "name" é'), [2] * 4)
    column = np.ones((3, 1), np.float32)
    assert_same(app.infer("scalar", {"INPUT0": column}).as_numpy("OUTPUT0"), column)
    # The model also answers with the shape that it saw before, in whatever test.
    with InferenceServerClient(triton.grpc_address) as direct:
        direct.infer("shape_tensor", as_inputs({"INPUT0": column, "SHAPE": [0, 0]}))
    result = app.infer("shape_tensor", {"INPUT0": column, "SHAPE": [0, 0]})
    assert parameters(result)["seen_shape"] == 0


@compared
def test_classification(app):
    scores = {"INPUT0": np.array([0.1, 0.7, 0.05, 0.15], np.float32)}
    result = app.infer("classifier", scores, [InferRequestedOutput("OUTPUT0", class_count=2)])
    assert result.as_numpy("OUTPUT0").tolist() == [b"0.700000:1:bee", b"0.150000:3:dog"]
    result = app.infer("classifier", scores, [InferRequestedOutput("OUTPUT0", class_count=9)])
    assert len(result.as_numpy("OUTPUT0")) == 4


@compared
def test_parameters_reach_the_model_and_its_own_come_back(app):
    given = {"text": 'é "quoted"\n', "count": -(2**63), "flag": False, "ratio": 0.1, "empty": ""}
    for name, value in given.items():
        assert (
            parameters(app.infer("echo", {"INPUT0": [1]}, parameters={name: value}))[name] == value
        )

    result = app.infer("echo", {"INPUT0": [1]}, request_id="é 1", priority=3, timeout=60_000_000)
    assert result.get_response().id == "é 1"
    assert parameters(result) == {"seen_id": "é 1", "seen_priority": 3}
    signed = message("echo", {"INPUT0": [1]}, parameters={"priority": {"int64_param": 1}})
    assert app.stub.ModelInfer(signed).parameters["seen_priority"].int64_param == 1


@compared
def test_headers_reach_triton(app):
    headers = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "vendor=1"}
    assert (
        headers.items() <= parameters(app.infer("echo", {"INPUT0": [1]}, headers=headers)).items()
    )


@compared
def test_parameters_of_tensors_that_triton_ignores(app):
    request = message("echo", {"INPUT0": [1]}, [InferRequestedOutput("OUTPUT0")])
    request.inputs[0].parameters["colour"].string_param = "red"
    request.outputs[0].parameters["binary_data"].bool_param = True
    request.raw_input_contents.append(b"surplus")
    assert app.stub.ModelInfer(request).raw_output_contents == [b"\1\0\0\0"]


@compared
def test_parameters_that_triton_refuses(app):
    for name, value in (
        ("priority", {"int64_param": -1}),
        ("priority", {"string_param": "high"}),
        ("timeout", {"string_param": "soon"}),
        ("sequence_id", {"uint64_param": 1}),
        ("sequence_id", {"bool_param": True}),
        ("sequence_start", {"int64_param": 1}),
        ("triton_secret", {"bool_param": True}),
        ("unsigned", {"uint64_param": 1}),
    ):
        with fails("INVALID_ARGUMENT"):
            app.stub.ModelInfer(message("echo", {"INPUT0": [1]}, parameters={name: value}))


def altered(raw=None, **fields):
    """A good request to `echo`, with other fields in its input."""
    tensor = {"name": "INPUT0", "datatype": "INT32", "shape": [1]} | fields
    contents = [bytes(4)] if raw is None else raw
    return wire.ModelInferRequest(model_name="echo", inputs=[tensor], raw_input_contents=contents)


@compared
def test_requests_that_triton_refuses(app):
    one = {"INPUT0": [1]}
    for request in (
        message("nothing", one),
        message("", one),
        message("versions", one, model_version="3"),
        message("versions", one, model_version="latest"),
        message("echo", {}),
        message("echo", {}, id="mine"),
        message("simple", {"INPUT0": ROW}),
        message("echo", one | {"EXTRA": [1]}),
        message("echo", [inline("INPUT0", [1])] * 2),
        message("echo", one, [InferRequestedOutput("NOTHING")]),
        message("slow", one),
        message("scalar", {"INPUT0": np.ones((9, 1), np.float32)}),
        message("repeat", {"COUNT": [1]}),
        altered(name="NOTHING"),
        altered(datatype="FP32"),
        altered(datatype="INT33"),
        altered(shape=[1, 1]),
        altered(shape=[-1]),
        altered(shape=[2]),
        altered(raw=[bytes(3)]),
        altered(raw=[]),
    ):
        with fails():
            app.stub.ModelInfer(request)


@compared
def test_errors_of_the_model(app):
    with fails("INTERNAL", "-1 is negative"):
        app.infer("moody", {"INPUT0": [-1]})
    codes = {
        "UNKNOWN": "UNKNOWN",
        "NOT_FOUND": "NOT_FOUND",
        "INVALID_ARG": "INVALID_ARGUMENT",
        "UNAVAILABLE": "UNAVAILABLE",
        "UNSUPPORTED": "UNIMPLEMENTED",
        "ALREADY_EXISTS": "ALREADY_EXISTS",
        "CANCELLED": "CANCELLED",
    }
    for theirs, code in codes.items():
        with fails(code, "100% é\n"):
            app.infer(
                "moody", {"INPUT0": [1]}, parameters={"fail": "100% é\n.", "fail_code": theirs}
            )


@compared
def test_many_requests_at_once(app):
    futures = [app.start("identity_int32", {"INPUT0": [value]}) for value in range(64)]
    assert [number(future.result()) for future in futures] == list(range(64))


@compared
def test_compression(app):
    values = np.zeros(50_000, np.int32)
    for algorithm in "gzip", "deflate":
        result = app.infer("echo", {"INPUT0": values}, compression_algorithm=algorithm)
        assert_same(result.as_numpy("OUTPUT0"), values)


@pytest.mark.parametrize("routes", [["http"]])
@compared
def test_messages_above_64_mib(app):
    values = np.arange(65 * MIB // 4, dtype=np.int32)
    assert np.array_equal(app.infer("echo", {"INPUT0": values}).as_numpy("OUTPUT0"), values)
    stream = app.stream()
    stream.send("echo", {"INPUT0": values})
    (result,) = stream.finish()
    assert np.array_equal(result.as_numpy("OUTPUT0"), values)
