"""With `split`, a request of any number of rows goes as batches, and comes back as one."""

import numpy as np
import pytest

from api.client import MIB, refused
from api.routes import both_ports, every_route, lane_only
from api.tensors import assert_same
from support import wait_until
from support.repository import identity_config
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["simple", "running_sums", "repeat", "shape_tensor", "identity_int32", "image_sum"]
ROWS = np.arange(21 * 3, dtype=np.int32).reshape(21, 3)
SCRIPTED = """
    backend: "python" default_model_filename: "by_rows.py" max_batch_size: 8
    instance_group { count: 3 kind: KIND_CPU }
    input { name: "INPUT0" data_type: TYPE_INT32 dims: [3] }
    output { name: "OUTPUT0" data_type: TYPE_INT32 dims: [-1] }
"""


@pytest.fixture(scope="module", autouse=True)
def batching_models(triton):
    triton.add_model("rows_of_3", identity_config("INT32", [3], max_batch_size=8))
    triton.add_model("open_rows", identity_config("INT32", [-1], max_batch_size=8))
    triton.add_model("rows_of_text", identity_config("BYTES", [2], max_batch_size=8))
    triton.add_model("by_rows", SCRIPTED)


@every_route
@pytest.mark.parametrize("model", ["rows_of_3", "open_rows"])
@pytest.mark.parametrize("rows", [1, 8, 9, 16, 21])
def test_rows_come_back_in_order_wherever_the_tensors_lie(client, model, rows):
    lease, sent = client.lease(), ROWS[:rows]
    placed = [lease.put("INPUT0", sent)]
    # The first reply confirms the declaration, and Triton writes the later ones in place.
    for _ in range(2):
        for inputs, fields in [
            (placed, {"outputs": [lease.room("OUTPUT0", 1024, 1000)]}),
            (placed, {"output_room": lease.slice(1024, 1000)}),
            ({"INPUT0": sent}, {}),
        ]:
            lease.memory[1024:] = b"\xff" * (len(lease.memory) - 1024)
            before = client.sent_upstream()
            result = client.infer(model, inputs, split=True, **fields)

            assert_same(result["OUTPUT0"], sent)
            assert result.tensors["OUTPUT0"].HasField("slice") == bool(fields)
            assert set(lease.memory[1024 + sent.nbytes :]) == {0xFF}
            assert client.sent_upstream() - before == -(-rows // 8)


@lane_only
def test_a_slice_that_is_too_small_is_not_overrun(client):
    lease = client.lease()
    client.infer("rows_of_3", {"INPUT0": ROWS[:1]})
    result = client.infer(
        "rows_of_3", {"INPUT0": ROWS}, [lease.room("OUTPUT0", 0, 100)], split=True
    )

    assert_same(result["OUTPUT0"], ROWS)
    assert set(lease.memory[:]) == {0}


@both_ports
def test_strings_are_split_between_rows(client):
    lease = client.lease()
    sent = np.array([[b"x" * row, b"\0%d" % row] for row in range(21)], dtype=object)
    for inputs in {"INPUT0": sent}, [lease.put("INPUT0", sent)]:
        for outputs in [], [lease.room("OUTPUT0", 2048)]:
            result = client.infer("rows_of_text", inputs, outputs, split=True)
            assert result["OUTPUT0"].tolist() == sent.tolist()


@both_ports
def test_more_batches_than_go_at_once(client):
    sent = np.arange(3 * 5003, dtype=np.int32).reshape(-1, 3)
    inputs = [client.lease(MIB).put("INPUT0", sent)]
    assert_same(client.infer("open_rows", inputs, split=True)["OUTPUT0"], sent)


@lane_only
def test_no_rows_give_empty_outputs_without_a_call(client):
    before = client.sent_upstream()
    for model, shape in ("rows_of_3", (0, 3)), ("open_rows", (0, 0)):
        output = client.infer(model, {"INPUT0": ROWS[:0]}, split=True)["OUTPUT0"]
        assert (output.shape, output.dtype) == (shape, np.int32)
    assert client.sent_upstream() == before


@lane_only
def test_a_model_without_batches_gets_the_request_whole(client):
    sent = ROWS.ravel()
    assert_same(client.infer("identity_int32", {"INPUT0": sent}, split=True)["OUTPUT0"], sent)


@both_ports
def test_the_batches_run_at_once_and_stay_pinned_until_the_last_has_settled(client, gate):
    lease = client.lease()
    tensors = [lease.put("INPUT0", ROWS)], [lease.room("OUTPUT0", 1024)]
    fields = {"split": True, "number": 1, "parameters": gate.parameters}
    call = client.start_infer("by_rows", *tensors, **fields)
    gate.wait_for_arrival(3)
    call.cancel()
    with refused("SLICE_BUSY"):
        client.infer("by_rows", *tensors, split=True)
    gate.open()
    client.call("Settle", number=1)

    assert_same(client.infer("by_rows", *tensors, split=True)["OUTPUT0"], ROWS)


@lane_only
def test_no_further_batch_goes_once_the_caller_has_given_up(client, gate):
    sent = np.zeros((8000, 3), np.int32)
    before = client.sent_upstream()
    call = client.hold(gate, "by_rows", {"INPUT0": sent}, split=True)
    call.cancel()
    client.call("Ready")
    gate.open()
    wait_until(lambda: client.session_status().in_flight == 0)
    assert client.sent_upstream() - before == 64


@both_ports
@pytest.mark.parametrize(
    ("fault", "reason", "mention"),
    [
        ("fails", "MODEL_FAILED", "5 rows are too few"),
        ("sums", "TENSOR_MISMATCH", "has shape [1, 3] for 8 rows: its first dimension is not"),
        ("narrows", "TENSOR_MISMATCH", "[8, 3] in one batch and [5, 2] in another"),
    ],
)
def test_batches_that_do_not_make_one_result_fail_the_request(client, fault, reason, mention):
    with refused(reason, mention) as error:
        client.infer("by_rows", {"INPUT0": ROWS}, parameters={"fault": fault}, split=True)
    assert (error.outcome, error.settled) == (pb.OUTCOME_RAN, True)


@lane_only
@pytest.mark.parametrize(
    ("model", "mention"),
    [("running_sums", "stateful"), ("repeat", "decoupled"), ("shape_tensor", "shape tensor")],
)
def test_a_model_whose_rows_cannot_be_told_apart_is_refused(client, model, mention):
    with refused("INVALID_REQUEST", "cannot be split", mention):
        client.infer(model, {"INPUT0": ROWS}, split=True)
    with refused("INVALID_REQUEST", "cannot be split", mention):
        client.call("PlanLayout", layout={"model": model, "split": True})


@lane_only
def test_a_large_batch_needs_split_and_its_refusal_says_so(client):
    spec = {"model": "rows_of_3", "tensors": [{"name": "INPUT0", "shape": ROWS.shape}]}
    with refused("TENSOR_MISMATCH", "[21, 3]", "split"):
        client.infer("rows_of_3", {"INPUT0": ROWS})
    with refused("TENSOR_MISMATCH", "[21, 3]", "split"):
        client.call("PlanLayout", layout=spec)

    layout = client.call("PlanLayout", layout=spec | {"split": True}).layout
    assert layout.outputs[0].slice.byte_size == ROWS.nbytes


@lane_only
def test_more_rows_than_the_limit_are_refused(client):
    images = np.zeros((32 * 2**20 + 1, 0, 0, 3), np.uint8)
    with refused("LIMIT_EXCEEDED", "1048576 batches of 32"):
        client.infer("image_sum", {"IMAGES": images}, split=True)


@lane_only
def test_rows_that_are_shorter_than_declared_are_joined_every_time(client, triton):
    config = identity_config("INT32", [4], max_batch_size=8).replace("[4]", "[-1]", 1)
    triton.add_model("shorter_rows", config)
    room = client.lease().slice()
    for _ in range(2):
        result = client.infer("shorter_rows", {"INPUT0": ROWS}, split=True, output_room=room)
        assert_same(result["OUTPUT0"], ROWS)


@lane_only
def test_batches_take_turns_under_the_operators_cap(connect, make_daemon, triton, gate):
    client = connect(make_daemon(triton, config={"models": {"by_rows": {"max_in_flight": 1}}}))
    call = client.hold(gate, "by_rows", {"INPUT0": ROWS}, split=True)
    assert client.sent_upstream() == 1
    gate.open()
    assert_same(client.finish(call)["OUTPUT0"], ROWS)
