"""Any source may lie in any destination. OUTPUT1 of `simple` is INPUT0 less INPUT1."""

import numpy as np
import pytest

import tensorlease
from python_client.helpers import ints, refused


def full(value):
    return np.full((1, 16), value, np.int32)


@pytest.mark.parametrize(
    "view_of",
    [
        lambda io, name: io[name],
        lambda io, name: io[name][:, ::-1],
        lambda io, name: memoryview(io[name]),
        lambda io, name: tensorlease.attach(io.handle(name)),
    ],
    ids=["view", "reversed", "memoryview", "attached"],
)
def test_inputs_may_be_shifted_and_swapped(model, view_of):
    with model("simple").lease() as io:
        io["INPUT0"][:] = 10
        result = io.infer({"INPUT0": full(100), "INPUT1": view_of(io, "INPUT0")})
        assert result["OUTPUT1"].tolist() == full(90).tolist()
        result = io.infer({"INPUT0": view_of(io, "INPUT1"), "INPUT1": view_of(io, "INPUT0")})
        assert result["OUTPUT1"].tolist() == full(-90).tolist()


def test_inputs_may_be_shifted_under_asyncio(run):
    async def test(_, simple):
        async with simple.lease() as io:
            io["INPUT0"][:] = 10
            result = await io.infer({"INPUT0": full(100), "INPUT1": io["INPUT0"]})
            assert result["OUTPUT1"].tolist() == full(90).tolist()

    run(test, "simple")


def test_an_input_without_room_is_read_before_its_source_is_written(model):
    with model("simple").lease(inline=["INPUT1"]) as io:
        io["INPUT0"][:] = 10
        result = io.infer({"INPUT0": full(100), "INPUT1": io["INPUT0"]})
        assert result["OUTPUT1"].tolist() == full(90).tolist()


def test_a_value_may_partly_overlap_its_own_room(client, model):
    with model("identity_int32").lease(shapes={"INPUT0": [1000]}) as io:
        io["INPUT0"] = ints(1000)
        narrow = io["INPUT0"].view(np.int16)[:1000]
        expected = narrow.tolist()
        io["INPUT0"] = narrow
        assert io.infer()["OUTPUT0"].tolist() == expected
        assert io.infer({"INPUT0": io["INPUT0"][3:]})["OUTPUT0"].tolist() == expected[3:]

    raw = client.lease(8)
    raw.write(b"abcdefgh")
    raw.write(raw.array()[::2], 3)
    assert raw.read() == b"abcacegh"


def test_inputs_that_are_refused_leave_the_lease_as_it_was(model):
    with model("simple").lease() as io:
        io["INPUT0"][:] = 10
        with refused("TENSOR_MISMATCH"):
            io.infer({"INPUT0": full(100), "INPUT1": ints(3)})
        assert io["INPUT0"].tolist() == full(10).tolist()


@pytest.mark.parametrize("shift", [0, 100])
def test_an_output_may_be_written_over_an_input(client, model, shift):
    array = client.lease(8000).array(np.int32)
    array[:] = ints(2000)
    out = {"OUTPUT0": array[shift : shift + 1000]}
    model("identity_int32").infer({"INPUT0": array[:1000]}, out=out)
    assert out["OUTPUT0"].tolist() == ints(1000).tolist()
