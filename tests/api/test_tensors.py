"""Every type, and every kind of tensor and model."""

import numpy as np
import pytest

from api.client import KIB, MIB
from api.routes import every_route
from api.tensors import DTYPES, assert_same, encode, inline, strings
from support.repository import DATATYPES
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = [
    *(f"identity_{name.lower()}" for name in DATATYPES),
    *("simple_batch", "optional", "matrix", "strings", "versions", "ensemble"),
    *("scalar", "odd_names", "classifier", "shape_tensor"),
]
pytestmark = every_route


def assert_survives(client, model, array):
    """The array comes back the same, whether it goes and returns inline or through a lease."""
    room = len(encode(array)) + 64 - len(encode(array)) % 64
    lease = client.lease(2 * room)
    for source in inline("INPUT0", array), lease.put("INPUT0", array):
        for output in "OUTPUT0", lease.room("OUTPUT0", room):
            lease.memory[room:] = b"\xff" * (len(lease.memory) - room)
            assert_same(client.infer(model, [source], [output])["OUTPUT0"], array)


def test_every_bit_of_every_fixed_size_type_survives(client):
    random = np.random.default_rng(0)
    for name in set(DATATYPES) - {"BYTES"}:
        dtype = DTYPES[pb.DataType.Value(f"DATA_TYPE_{name}")]
        bits = random.integers(0, 2 if name == "BOOL" else 256, 37 * dtype.itemsize, np.uint8)
        assert_survives(client, f"identity_{name.lower()}", bits.view(dtype))


@pytest.mark.parametrize("model", ["identity_bytes", "strings"])
def test_strings_survive_whole(client, model):
    for words in (
        strings(b""),
        strings(b"", b"ends in NUL\0", b"\0\0", "naïve 猫".encode(), b"\xff\xfe", b""),
        strings(b"before", b"x" * MIB, b"after"),
        strings(*(b"%d" % n for n in range(20 * KIB))),
    ):
        assert_survives(client, model, words)


def test_tensors_may_be_empty(client):
    assert_survives(client, "identity_int32", np.zeros(0, np.int32))
    assert_survives(client, "identity_bytes", strings())
    assert_survives(client, "matrix", np.zeros((3, 0), np.float32))


def test_an_empty_tensor_needs_neither_content_nor_room(client):
    lease = client.lease()
    nothing = pb.Tensor(name="INPUT0", shape=[0])
    for offset in 0, lease.info.byte_size:
        result = client.infer("echo", [nothing], [lease.room("OUTPUT0", offset, 0)])
        assert_same(result["OUTPUT0"], [])


def test_scalars(client):
    assert_survives(client, "scalar", np.array([[1.5], [-2.5]], np.float32))


def test_batched_requests_get_their_own_rows(client):
    batches = [np.full((rows, 16), rows, np.int32) for rows in (1, 2, 3, 8, 1, 4)]
    calls = [client.start_infer("simple_batch", {"INPUT0": it, "INPUT1": 3 * it}) for it in batches]
    for batch, call in zip(batches, calls, strict=True):
        assert_same(client.finish(call)["OUTPUT0"], 4 * batch)


def test_an_optional_input_may_be_left_out(client):
    first = client.lease().put("INPUT0", [1, 2, 3, 4])
    assert_same(client.infer("optional", [first])["OUTPUT0"], [1, 2, 3, 4])
    both = [inline("INPUT1", [10] * 4), first]
    assert_same(client.infer("optional", both)["OUTPUT0"], [11, 12, 13, 14])


def test_a_shape_tensor_has_no_batch_dimension(client):
    batch = np.ones((3, 5), np.float32)
    for shape in inline("SHAPE", [7, 9]), client.lease().put("SHAPE", [7, 9]):
        result = client.infer("shape_tensor", [shape, inline("INPUT0", batch)])
        assert_same(result["OUTPUT0"], batch)
        assert result.parameters["seen_shape"] == 7


def test_a_version_can_be_chosen(client):
    for asked, ran in ("1", 1), ("2", 2), ("", 2):
        result = client.infer("versions", {"INPUT0": [10]}, version=asked)
        assert result.response.version == str(ran)
        assert_same(result["OUTPUT0"], [10 * ran])


def test_names_may_hold_any_character(client):
    lease = client.lease()
    name = 'same "name" é'
    inputs = [lease.put("INPUT/image:0", [1] * 4), inline(name, [2] * 4)]
    result = client.infer("odd_names", inputs, ["OUTPUT/image:0", lease.room(name, 64)])
    assert_same(result["OUTPUT/image:0"], [1] * 4)
    assert_same(result[name], [2] * 4)


def test_classification_returns_the_top_classes_with_their_labels(client):
    scores = client.lease().put("INPUT0", np.array([0.125, 0.5, 0, 0.25], np.float32))
    top = pb.RequestedOutput(name="OUTPUT0", classification=2)
    result = client.infer("classifier", [scores], [top])
    assert_same(result["OUTPUT0"], strings(b"0.500000:1:bee", b"0.250000:3:dog"))


def test_an_ensemble_is_a_model_like_any_other(client):
    lease = client.lease()
    first, second = np.arange(16, dtype=np.int32)[None], np.ones((1, 16), np.int32)
    inputs = [lease.put("INPUT0", first), inline("INPUT1", second)]
    for outputs in [], ["OUTPUT0", lease.room("OUTPUT1", 64)]:
        result = client.infer("ensemble", inputs, outputs)
        assert list(result) == ["OUTPUT0", "OUTPUT1"]
        assert_same(result["OUTPUT0"], 2 * first)
        assert_same(result["OUTPUT1"], 2 * second)
        assert result.parameters == {}
