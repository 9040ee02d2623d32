"""The daemon lays a request's outputs out in one slice, and says how much room they want."""

import numpy as np

from api.client import refused
from api.routes import every_route
from api.tensors import assert_same
from support import ROOT
from support.repository import identity_config

MODELS = ["simple", "detector", "repeat"]
SIMPLE = {"INPUT0": [[5] * 16], "INPUT1": [[3] * 16]}


def places(result):
    return {
        name: tensor.slice.offset if tensor.HasField("slice") else "inline"
        for name, tensor in result.tensors.items()
    }


@every_route
def test_outputs_lie_aligned_in_the_room_before_and_after_their_sizes_are_confirmed(client):
    lease = client.lease()
    for _ in range(3):
        lease.memory[:] = b"\xff" * len(lease.memory)
        result = client.infer("simple", SIMPLE, output_room=lease.slice(8, 184))

        assert places(result) == {"OUTPUT0": 64, "OUTPUT1": 128}
        assert_same(result["OUTPUT0"], [[8] * 16])
        assert_same(result["OUTPUT1"], [[2] * 16])
        assert result.response.output_room_wanted == 128
        assert set(lease.memory[:64] + lease.memory[192:]) == {0xFF}


@every_route
def test_what_does_not_fit_comes_inline_and_the_room_that_is_wanted_holds_it(client):
    lease = client.lease()
    first = client.infer("detector", {"COUNT": [20]}, output_room=lease.slice(0, 100))
    assert (places(first)["BOXES"], places(first)["LABELS"]) == ("inline", 0)

    room = lease.slice(0, first.response.output_room_wanted)
    second = client.infer("detector", {"COUNT": [20]}, output_room=room)

    assert "inline" not in places(second).values()
    for name in "BOXES", "LABELS":
        assert_same(second[name], first[name])


def test_an_output_with_a_slice_of_its_own_takes_no_room(client):
    lease = client.lease()
    outputs = [lease.room("OUTPUT0", 1024, 64), "OUTPUT1"]
    result = client.infer("simple", SIMPLE, outputs, output_room=lease.slice(0, 64))

    assert places(result) == {"OUTPUT0": 1024, "OUTPUT1": 0}
    assert result.response.output_room_wanted == 64


def test_the_room_is_pinned_like_any_output(client, gate):
    lease = client.lease()
    held = client.hold(gate, "simple", SIMPLE, output_room=lease.slice(0, 128))
    with refused("SLICE_BUSY"):
        client.infer("echo", **lease.io(1))
    gate.open()
    client.finish(held)
    with refused("INVALID_REQUEST", "output_room", "overlaps"):
        client.infer("echo", **lease.io(1), output_room=lease.slice(0, 128))
    with refused("SLICE_OUT_OF_RANGE", "output_room"):
        client.infer("simple", SIMPLE, output_room=lease.slice(0, 2**40))


def test_a_stream_takes_no_room(client):
    with refused("INVALID_REQUEST", "slices"):
        next(client.stream("repeat", {"COUNT": [1]}, output_room=client.lease().slice()))


def test_the_rows_are_not_counted_in_a_shape_tensor(client, triton):
    config = (ROOT / "tests/models/shape_tensor/config.pbtxt").read_text()
    triton.add_model("shape_first", config.replace("dims: [-1]", "dims: [3]"))
    room = client.lease().slice()
    for rows in 2, 4:
        sent = np.ones((rows, 3), np.float32)
        result = client.infer("shape_first", {"SHAPE": [1, 2], "INPUT0": sent}, output_room=room)
        assert_same(result["OUTPUT0"], sent)


def test_a_declaration_that_was_broken_is_not_trusted_however_large(client, triton):
    declared = 9 << 20
    config = identity_config("UINT8", [declared], max_batch_size=8)
    triton.add_model("outgrown", config.replace(f"dims: [{declared}]", "dims: [-1]", 1))
    inputs, room = client.lease(8 * declared + 8), client.lease(9 * declared).slice()
    for rows in 1, 8:
        tensor = inputs.put("INPUT0", np.zeros((rows, declared + 1), np.uint8))
        result = client.infer("outgrown", [tensor], output_room=room)
        assert result["OUTPUT0"].shape == (rows, declared + 1)
