"""The ways to ask for `split` in Python. The conformance suite has what the daemon then does."""

import numpy as np
import pytest

from python_client.helpers import ints, refused

ROWS = [21, 0, 8, 3]


def operands(rows):
    return {"INPUT0": ints(16 * rows).reshape(rows, 16), "INPUT1": np.ones((rows, 16), np.int32)}


def assert_sums(result, rows):
    np.testing.assert_array_equal(result["OUTPUT0"], operands(rows)["INPUT0"] + 1, strict=True)


@pytest.mark.parametrize("options", [{}, {"split": True}], ids=["plain", "said_again"])
def test_a_lease_made_with_split_is_reshaped_to_any_number_of_rows(model, options):
    with model("simple_batch").lease(shapes={"INPUT0": (21, 16)}, split=True) as io:
        for rows in ROWS:
            io.reshape({"INPUT0": (rows, 16), "INPUT1": (rows, 16)})
            for name, array in operands(rows).items():
                io[name][:] = array
            assert_sums(io.infer(**options), rows)
        with refused("TENSOR_MISMATCH", "[22, 16]", "larger") as caught:
            io.reshape({"INPUT0": (22, 16)})
        assert "split" not in str(caught.value)


def test_one_request_of_an_ordinary_lease_may_be_split(model):
    with model("image_sum").lease(shapes={"IMAGES": (32, 4, 4, 3)}) as io:
        for rows in (70, 0):
            io["IMAGES"] = np.ones((rows, 1, 1, 3), np.uint8)
            assert io.infer(split=True)["SUM"].tolist() == [[3]] * rows
        with refused("TENSOR_MISMATCH", "[33, 4, 4, 3]", "split=True"):
            io.reshape({"IMAGES": (33, 4, 4, 3)})


def test_a_split_request_writes_to_out(client, model):
    out = {"OUTPUT0": client.lease(21 * 64).array(np.int32, (21, 16))}
    model("simple_batch").infer(operands(21), out=out, split=True)
    assert_sums(out, 21)


def test_tasks_split_arrays_and_leases(run):
    async def test(_, model):
        async with model.lease(shapes={"INPUT0": (21, 16)}, split=True) as io:
            for rows in ROWS:
                assert_sums(await model.infer(operands(rows), split=True), rows)
                assert_sums(await io.infer(operands(rows)), rows)

    run(test, "simple_batch")
