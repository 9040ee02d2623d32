"""What the daemon has never heard of goes through: fields, methods and headers."""

import contextlib

import grpc
import pytest
from tritonclient.grpc import service_pb2 as wire

from dropin.app import fails, message
from dropin.later_triton import NEW_FIELD, SERVICE, LaterTriton, text
from dropin.watching import wait_for_triton
from support import DEADLINE


@pytest.fixture
def later(triton):
    with contextlib.closing(LaterTriton(triton.grpc_address)) as relay:
        yield relay


@pytest.fixture
def daemon(later, make_daemon, files):
    daemon = wait_for_triton(make_daemon(later.grpc_address))
    yield daemon
    daemon.stop()


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(daemon.target) as channel:
        yield channel


def inference_with_new_fields(region):
    request = message("echo", **region.io(7))
    for part in request, request.inputs[0], request.outputs[0]:
        part.MergeFromString(NEW_FIELD)
    return request


@pytest.mark.parametrize("method", ["ModelConfig", "ModelMetadata", "ModelStatistics"])
def test_new_fields_of_plain_calls(app, later, method):
    request = getattr(wire, f"{method}Request")(name="echo")
    request.MergeFromString(NEW_FIELD)
    assert NEW_FIELD in getattr(app.stub, method)(request).SerializeToString()
    assert later.requests[method] == request.SerializeToString()


def test_new_fields_of_an_inference(app, later):
    region = app.region()
    assert NEW_FIELD in app.stub.ModelInfer(inference_with_new_fields(region)).SerializeToString()
    assert later.requests["ModelInfer"].count(NEW_FIELD) == 3
    assert region.holds_output(7)


def test_new_fields_on_a_stream(app, later):
    region = app.region()
    (reply,) = app.stub.ModelStreamInfer(iter([inference_with_new_fields(region)]))
    assert NEW_FIELD in reply.SerializeToString()
    sent = later.requests.get("ModelStreamInfer") or later.requests["ModelInfer"]
    assert sent.count(NEW_FIELD) == 3
    assert region.holds_output(7)


def test_a_new_method(channel):
    reverse = channel.unary_unary(SERVICE + "Reverse")
    assert reverse(text("stressed"), timeout=DEADLINE) == text("desserts")
    with fails("OUT_OF_RANGE", "nothing to reverse"):
        reverse(text(""), timeout=DEADLINE)


def test_a_new_streaming_method(channel):
    replies = channel.stream_stream(SERVICE + "Reverse")(map(text, ["ab", "cd"]), timeout=DEADLINE)
    assert list(replies) == [text("ba"), text("dc")]


def test_a_method_that_triton_lacks_too(channel):
    with fails("UNIMPLEMENTED"):
        channel.unary_unary(SERVICE + "Nothing")(b"", timeout=DEADLINE)


def test_headers(app, later):
    headers = {"x-tenant": "lobby", "x-token-bin": b"\0\xff"}
    app.client.get_inference_statistics("echo", headers=headers)
    app.infer("echo", {"INPUT0": [1]}, headers=headers)
    for method in "ModelStatistics", "ModelInfer":
        assert headers.items() <= later.headers[method].items()

    later.headers.clear()
    stream = app.stream(headers=headers)
    stream.send("echo", {"INPUT0": [1]})
    stream.finish()
    assert any(headers.items() <= seen.items() for seen in list(later.headers.values()))


@pytest.mark.parametrize("method", ["ModelInfer", "SystemSharedMemoryRegister", "ModelStreamInfer"])
def test_bytes_that_are_no_message_are_an_error(channel, app, method):
    with fails():
        list(channel.stream_stream(SERVICE + method)(iter([b"\xff"]), timeout=DEADLINE))
    app.assert_works(app.region())
