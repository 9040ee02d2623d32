"""A bad request gets a clear reason, never reaches Triton, and costs its session nothing."""

import struct

import numpy as np
import pytest

from api.client import MIB, refused
from api.routes import lane_only
from api.tensors import describe, inline
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["simple", "simple_batch", "matrix", "identity_bytes", "repeat", "running_sums"]

# Stand-ins for lease ids, until a test has leases.
MINE, THEIRS = 2**40, 2**41
ROW = np.zeros((1, 16), np.int32)
FIRST, SECOND = inline("INPUT0", ROW), inline("INPUT1", ROW)


def at(offset, byte_size=64, lease=MINE):
    return pb.Slice(lease_id=lease, offset=offset, byte_size=byte_size)


def case(reason, *mentions, tensor="", model="simple", inputs=(FIRST, SECOND), **fields):
    return reason, mentions, tensor, {"model": model, "inputs": inputs, **fields}


def bad_input(reason, first, *mentions):
    return case(reason, "INPUT0", *mentions, tensor="INPUT0", inputs=[first, SECOND])


def bad_only_input(reason, model, **tensor):
    inputs = [pb.Tensor(name="INPUT0", **tensor)]
    return case(reason, "INPUT0", tensor="INPUT0", model=model, inputs=inputs)


def bad_strings(count, data):
    return bad_only_input("TENSOR_MISMATCH", "identity_bytes", shape=[count], data=data)


def bad_output(reason, **output):
    outputs = [pb.RequestedOutput(name="OUTPUT0", **output)]
    return case(reason, "OUTPUT0", tensor="OUTPUT0", outputs=outputs)


def placed(where):
    return describe("INPUT0", ROW, slice=where)


def batch(first_rows, second_rows):
    return {
        "INPUT0": np.zeros((first_rows, 16), np.int32),
        "INPUT1": np.zeros((second_rows, 16), np.int32),
    }


def step(**sequence):
    fields = {"inputs": {"INPUT0": [1]}, "sequence": sequence, "sequence_start": True}
    return {"model": "running_sums", **fields}


MODEL_CASES = {
    "no model": case("INVALID_REQUEST", model=""),
    "unknown model": case("MODEL_UNAVAILABLE", "nothing", model="nothing"),
    "model that is a path": case("MODEL_UNAVAILABLE", model="../models/simple"),
    "model with a line break": case("MODEL_UNAVAILABLE", model="simple\r\nHost: x"),
    "unknown version": case("MODEL_UNAVAILABLE", "simple", "7", version="7"),
    "stale revision": case("MODEL_CHANGED", "simple", model_revision=1),
    "decoupled model": case("MODEL_DECOUPLED", "repeat", model="repeat", inputs={"COUNT": [1]}),
}
TENSOR_CASES = {
    "unknown input": case(
        "TENSOR_UNKNOWN", "INPUT9", tensor="INPUT9", inputs=[FIRST, SECOND, inline("INPUT9", ROW)]
    ),
    "unknown output": case("TENSOR_UNKNOWN", "OUTPUT9", tensor="OUTPUT9", outputs=["OUTPUT9"]),
    "missing input": case("TENSOR_MISMATCH", "INPUT1", tensor="INPUT1", inputs=[FIRST]),
    "input twice": case("INVALID_REQUEST", "INPUT0", inputs=[FIRST, SECOND, FIRST]),
    "output twice": case("INVALID_REQUEST", "OUTPUT0", outputs=["OUTPUT0", "OUTPUT0"]),
    "wrong type": bad_input(
        "TENSOR_MISMATCH", inline("INPUT0", ROW.astype(np.float32)), "INT32", "FP32"
    ),
    "unknown type": bad_input(
        "TENSOR_MISMATCH", pb.Tensor(name="INPUT0", datatype=99, shape=[1, 16], data=bytes(64))
    ),
    "wrong rank": bad_input("TENSOR_MISMATCH", inline("INPUT0", ROW[0])),
    "wrong dimension": bad_input("TENSOR_MISMATCH", inline("INPUT0", ROW[:, :15]), 15, 16),
    "too few bytes": bad_input("TENSOR_MISMATCH", describe("INPUT0", ROW, data=bytes(63)), 63, 64),
    "too many bytes": bad_input("TENSOR_MISMATCH", describe("INPUT0", ROW, data=bytes(65)), 65),
    "no content": bad_input("TENSOR_MISMATCH", describe("INPUT0", ROW)),
    "negative dimension": bad_only_input(
        "TENSOR_MISMATCH", "matrix", shape=[-1, -1], data=bytes(4)
    ),
    "size that wraps to 0": bad_only_input("TENSOR_MISMATCH", "matrix", shape=[2**31, 2**31]),
    "batch too large": case("TENSOR_MISMATCH", 9, 8, model="simple_batch", inputs=batch(9, 9)),
    "batch of none": case("TENSOR_MISMATCH", model="simple_batch", inputs=batch(0, 0)),
    "batches that differ": case("TENSOR_MISMATCH", model="simple_batch", inputs=batch(2, 3)),
    "string longer than its data": bad_strings(1, struct.pack("<I", 9) + b"short"),
    "string of 4 GiB": bad_strings(2, b"\xff\xff\xff\xff" + bytes(8)),
    "half a length prefix": bad_strings(2, bytes(6)),
    "too few strings": bad_strings(3, bytes(8)),
    "too many strings": bad_strings(1, bytes(8)),
    "more strings than could be": bad_strings(2**62, bytes(8)),
    "leased string longer than its slice": bad_only_input(
        "TENSOR_MISMATCH", "identity_bytes", shape=[1], slice=at(0, 1024)
    ),
    "classification into a slice": bad_output("INVALID_REQUEST", classification=1, slice=at(0)),
}
SLICE_CASES = {
    "input in no lease": bad_input("LEASE_UNKNOWN", placed(at(0, lease=0))),
    "input in a foreign lease": bad_input("LEASE_UNKNOWN", placed(at(0, lease=THEIRS))),
    "output in a foreign lease": bad_output("LEASE_UNKNOWN", slice=at(0, lease=THEIRS)),
    "input larger than its slice": bad_input("TENSOR_MISMATCH", placed(at(0, 63)), 63, 64),
    "input past the end": bad_input("SLICE_OUT_OF_RANGE", placed(at(4033))),
    "input far past the end": bad_input("SLICE_OUT_OF_RANGE", placed(at(2**40))),
    "input offset that wraps": bad_input("SLICE_OUT_OF_RANGE", placed(at(2**64 - 32))),
    "input size that wraps": bad_input("SLICE_OUT_OF_RANGE", placed(at(64, 2**64 - 1))),
    "output past the end": bad_output("SLICE_OUT_OF_RANGE", slice=at(4033)),
    "output offset that wraps": bad_output("SLICE_OUT_OF_RANGE", slice=at(2**64 - 32)),
    "output over an input": case(
        "INVALID_REQUEST",
        inputs=[placed(at(0)), SECOND],
        outputs=[pb.RequestedOutput(name="OUTPUT0", slice=at(63))],
    ),
    "outputs over each other": case(
        "INVALID_REQUEST",
        outputs=[pb.RequestedOutput(name=f"OUTPUT{n}", slice=at(63 * n)) for n in (0, 1)],
    ),
}
OPTION_CASES = {
    "unknown session": case("SESSION_UNKNOWN", session="guess"),
    "slice without a session": case("SESSION_UNKNOWN", session="", inputs=[placed(at(0)), SECOND]),
    "number without a session": case("SESSION_UNKNOWN", session="", number=1),
    "sequence without a session": case("SESSION_UNKNOWN", session="", **step(id=1)),
    "parameter without a value": case(
        "INVALID_REQUEST", "empty", parameters={"empty": pb.Parameter()}
    ),
    "line break in traceparent": case("INVALID_REQUEST", traceparent="00\r\nX-Forged: 1"),
    "line break in tracestate": case("INVALID_REQUEST", tracestate="a=1\r\nX-Forged: 1"),
    "NUL in the id": case("INVALID_REQUEST", id="cut\0short"),
    "NUL in a parameter": case("INVALID_REQUEST", "prompt", parameters={"prompt": "cut\0short"}),
    "version that is a path": case("INVALID_REQUEST", version="1/../1"),
    "start of no sequence": case("INVALID_REQUEST", sequence_start=True),
    "stateful model without a sequence": case(
        "SEQUENCE_NOT_STARTED", model="running_sums", inputs={"INPUT0": [1]}
    ),
    "sequence without a key": case("INVALID_REQUEST", **step()),
    "sequence id 0": case("INVALID_REQUEST", **step(id=0)),
    "empty sequence id": case("INVALID_REQUEST", **step(text_id="")),
    "sequence id too long": case("INVALID_REQUEST", **step(text_id="x" * 129)),
    "shared handle": case("INVALID_REQUEST", **step(handle=1, shared=True)),
    **{
        f"reserved parameter {name}": case("INVALID_REQUEST", name, parameters={name: 1})
        for name in (
            *("priority", "timeout", "headers", "binary_data_output"),
            *("sequence_id", "sequence_start", "sequence_end", "triton_anything"),
        )
    },
}
LIMIT_CASES = {
    "inputs": case("LIMIT_EXCEEDED", inputs={f"INPUT{n}": [0] for n in range(1025)}),
    "outputs": case("LIMIT_EXCEEDED", outputs=[f"OUTPUT{n}" for n in range(1025)]),
    "parameters": case("LIMIT_EXCEEDED", parameters={f"p{n}": n for n in range(1025)}),
    "dimensions": case("LIMIT_EXCEEDED", inputs=[pb.Tensor(name="INPUT0", shape=[1] * 33), SECOND]),
    "model name": case("LIMIT_EXCEEDED", model="m" * 1025),
    "tensor name": case("LIMIT_EXCEEDED", outputs=["o" * 1025]),
    "parameter name": case("LIMIT_EXCEEDED", parameters={"p" * 1025: 1}),
}
GROUPS = {
    "models": MODEL_CASES,
    "tensors": TENSOR_CASES,
    "slices": SLICE_CASES,
    "options": OPTION_CASES,
    "limits": LIMIT_CASES,
}


@pytest.mark.parametrize("group", GROUPS)
def test_refused_before_triton_at_no_cost(client, other, subtests, group):
    mine = client.lease()
    mine.memory[:4] = struct.pack("<I", 1021)
    lease_ids = {MINE: mine.id, THEIRS: other.lease().id}

    for name, (reason, mentions, tensor, fields) in GROUPS[group].items():
        request = client.request(**fields)
        for where in (it.slice for it in (*request.inputs, *request.outputs)):
            if where.lease_id in lease_ids:
                where.lease_id = lease_ids[where.lease_id]
        with subtests.test(name):
            sent = client.sent_upstream()
            with refused(reason, *mentions) as error:
                client.wire.start("Infer", request).result()
            assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
            assert error.tensor == tensor or not tensor
            assert client.sent_upstream() == sent
            assert client.lease_status(mine).pins == 0

    session = client.session_status()
    assert (session.in_flight, session.sequences) == (0, 0)
    client.assert_works(mine)


def test_a_request_at_the_limits_is_served(client):
    parameters = {f"p{n}": n for n in range(1023)} | {"p" * 1024: 0}
    result = client.infer("echo", {"INPUT0": [1]}, parameters=parameters)
    assert parameters.items() <= result.parameters.items()


@lane_only
def test_a_request_above_64_mib_is_refused(client):
    client.start_infer("echo", {"INPUT0": np.zeros(16 * MIB + MIB, np.int32)})
    assert client.wire.receive(0).error.reason == pb.REASON_LIMIT_EXCEEDED
    client.assert_works()
