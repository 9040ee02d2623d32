import itertools

import numpy as np
import pytest

from api.client import refused
from api.routes import every_route, lane_only
from api.tensors import assert_same, strings
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = [
    *("simple", "simple_batch", "optional", "matrix", "detector"),
    *("identity_bytes", "odd_names", "shape_tensor"),
]


def bound(name, *shape, **fields):
    return pb.TensorBound(name=name, shape=shape, **fields)


def plan(client, model, *bounds, **fields):
    return client.call("PlanLayout", layout={"model": model, "tensors": bounds, **fields}).layout


def lease_layout(client, model, *bounds):
    response = client.call("Lease", layout={"model": model, "tensors": bounds})
    (info,) = response.leases
    return client.map(info), response.layout


def infer_in_layout(client, model, lease, layout, inputs):
    """Names each tensor's whole slice, however small the tensor is."""
    tensors = []
    for planned in layout.inputs:
        tensors.append(lease.put(planned.name, inputs[planned.name], planned.slice.offset))
        tensors[-1].slice.CopyFrom(planned.slice)
    outputs = [pb.RequestedOutput(name=it.name, slice=it.slice) for it in layout.outputs]
    return client.infer(model, tensors, outputs, model_revision=layout.model_revision)


def sizes(tensors):
    """Each tensor's shape and room; None for one that travels inline."""
    return {
        it.name: (list(it.shape), it.slice.byte_size if it.HasField("slice") else None)
        for it in tensors
    }


@every_route
def test_a_models_layout_is_ready_to_use(client):
    lease, layout = lease_layout(client, "simple")
    first, second = np.arange(16, dtype=np.int32)[None], np.full((1, 16), 5, np.int32)
    result = infer_in_layout(client, "simple", lease, layout, {"INPUT0": first, "INPUT1": second})
    assert_same(result["OUTPUT0"], first + second)
    assert_same(result["OUTPUT1"], first - second)
    assert [it.slice for it in result.response.outputs] == [it.slice for it in layout.outputs]


@every_route
def test_a_layout_serves_every_smaller_shape(client):
    lease, layout = lease_layout(client, "matrix", bound("INPUT0", 8, 8), bound("OUTPUT0", 8, 8))
    for shape in (8, 8), (3, 5), (1, 1), (0, 8), (8, 8):
        matrix = np.random.default_rng(shape).random(shape, np.float32)
        result = infer_in_layout(client, "matrix", lease, layout, {"INPUT0": matrix})
        assert_same(result["OUTPUT0"], matrix)
    assert client.status().counters.registrations == 1


def test_slices_are_aligned_apart_and_within_the_lease(client):
    bounds = bound("BOXES", 3, 4), bound("LABELS", 17)
    lease, layout = lease_layout(client, "detector", *bounds)
    slices = sorted((it.slice for it in (*layout.inputs, *layout.outputs)), key=lambda s: s.offset)
    assert len(slices) == 4
    assert all(it.lease_id == lease.id and it.offset % 64 == 0 for it in slices)
    assert all(a.offset + a.byte_size <= b.offset for a, b in itertools.pairwise(slices))
    end = slices[-1].offset + slices[-1].byte_size
    assert end <= layout.parts[0].byte_size <= lease.info.byte_size


def test_a_plan_is_the_same_layout_without_memory(client, connect, daemon):
    planned = plan(connect(daemon, session=False), "simple")
    assert not daemon.files()
    _, leased = lease_layout(client, "simple")
    for tensor in *leased.inputs, *leased.outputs:
        tensor.slice.lease_id = 0
    assert (planned.inputs, planned.outputs) == (leased.inputs, leased.outputs)
    assert planned.model_revision == client.call("DescribeModel", model="simple").model.revision
    assert {it.datatype for it in planned.inputs} == {pb.DATA_TYPE_INT32}


@lane_only
class TestPlanning:
    def test_one_inputs_batch_size_serves_for_the_rest(self, client):
        layout = plan(client, "simple_batch", bound("INPUT1", 5, 16))
        assert list(sizes([*layout.inputs, *layout.outputs]).values()) == [([5, 16], 320)] * 4

    def test_outputs_of_unknown_size_have_no_slice_unless_bounded(self, client):
        layout = plan(client, "detector", bound("LABELS", byte_size=1000))
        assert sizes(layout.outputs) == {
            "BOXES": ([-1, 4], None),
            "LABELS": ([-1], 1000),
            "RUNS": ([1], 8),
        }

    def test_strings_have_a_slice_only_by_byte_size(self, client):
        layout = plan(client, "identity_bytes", bound("INPUT0", 3))
        assert sizes(layout.inputs) == {"INPUT0": ([3], None)}
        (info,) = client.call(
            "Lease", layout={"model": "identity_bytes", "tensors": [bound("INPUT0", 3)]}
        ).leases
        assert info.byte_size > 0

    def test_an_optional_input_is_laid_out_when_named(self, client):
        assert list(sizes(plan(client, "optional").inputs)) == ["INPUT0"]
        assert sizes(plan(client, "optional", bound("INPUT1")).inputs)["INPUT1"] == ([4], 16)

    def test_outputs_can_be_chosen_and_tensors_kept_inline(self, client):
        layout = plan(client, "simple", bound("INPUT1", send_inline=True), outputs=["OUTPUT1"])
        assert sizes(layout.inputs) == {"INPUT0": ([1, 16], 64), "INPUT1": ([1, 16], None)}
        assert sizes(layout.outputs) == {"OUTPUT1": ([1, 16], 64)}

    def test_an_output_can_be_told_from_an_input_of_the_same_name(self, client):
        name = 'same "name" é'
        layout = plan(client, "odd_names", bound(name, byte_size=512, is_output=True))
        assert sizes(layout.inputs)[name] == ([4], 16)
        assert sizes(layout.outputs)[name] == ([4], 512)

    def test_a_shape_tensor_has_no_batch_dimension(self, client):
        layout = plan(client, "shape_tensor", bound("INPUT0", 3, 5))
        assert sizes(layout.inputs) == {"INPUT0": ([3, 5], 60), "SHAPE": ([2], 8)}

    @pytest.mark.parametrize(
        ("model", "bounds", "reason", "mention"),
        [
            ("nothing", [], "MODEL_UNAVAILABLE", "nothing"),
            ("simple", [bound("INPUT9")], "TENSOR_UNKNOWN", "INPUT9"),
            ("simple", [bound("INPUT0", 16)], "TENSOR_MISMATCH", "INPUT0"),
            ("simple", [bound("INPUT0", 1, 17)], "TENSOR_MISMATCH", "17"),
            ("simple_batch", [bound("INPUT0", 9, 16)], "TENSOR_MISMATCH", "9"),
            ("matrix", [], "TENSOR_MISMATCH", "INPUT0"),
            ("matrix", [bound("INPUT0", 2, -1)], "TENSOR_MISMATCH", "INPUT0"),
            ("matrix", [bound("INPUT0", 2**32, 2**32)], "TENSOR_MISMATCH", "INPUT0"),
        ],
    )
    def test_a_layout_that_cannot_be_is_refused(self, client, model, bounds, reason, mention):
        for method in "PlanLayout", "Lease":
            with refused(reason, mention):
                client.call(method, layout={"model": model, "tensors": bounds})
        assert not client.status().leases

    def test_rooms_that_overflow_together_are_refused(self, client):
        bounds = [bound(name, byte_size=2**63 - 64) for name in ("INPUT0", "INPUT1", "OUTPUT0")]
        with refused("TENSOR_MISMATCH", "overflows"):
            plan(client, "simple", *bounds)

    def test_an_unknown_output_is_refused(self, client):
        with refused("TENSOR_UNKNOWN", "OUTPUT9"):
            plan(client, "simple", outputs=["OUTPUT9"])


@every_route
def test_strings_fit_in_the_room_asked_for(client):
    bounds = bound("INPUT0", 3, byte_size=200), bound("OUTPUT0", byte_size=200)
    lease, layout = lease_layout(client, "identity_bytes", *bounds)
    for words in strings(b"one", b"two", b"three"), strings(b"4"):
        result = infer_in_layout(client, "identity_bytes", lease, layout, {"INPUT0": words})
        assert_same(result["OUTPUT0"], words)
