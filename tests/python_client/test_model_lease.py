"""`model.lease`: views, shapes, settling and pipelines."""

import pickle

import numpy as np
import pytest

from python_client.helpers import four, ints, refused, session_of
from support import DEADLINE
from support.repository import identity_config


def test_ten_thousand_frames_take_one_call_each_and_one_registration(client, model, triton):
    identity = model(triton.add_model("python_frame", identity_config("INT32", [16])))
    with identity.lease() as io:
        before = session_of(client).calls
        for frame in range(10_000):
            io["INPUT0"][:] = frame
            assert io.infer(timeout=DEADLINE)["OUTPUT0"][-1] == frame
        assert session_of(client).calls - before == 10_000
    counters = client.status().counters
    assert (counters.registrations, counters.http_requests + counters.grpc_requests) == (1, 10_000)


def test_the_largest_shape_serves_every_smaller_one_with_no_call(client, model):
    with model("image_sum").lease(shapes={"IMAGES": (8, 32, 32, 3)}) as io:
        before = session_of(client).calls
        shapes = [(8, 32, 32, 3), (3, 32, 32, 3), (2, 5, 7, 3), (8, 32, 32, 3)]
        for shape in shapes:
            io.reshape({"IMAGES": shape})
            assert io["IMAGES"].shape == shape
            assert io["IMAGES"].flags.c_contiguous
            io["IMAGES"][:] = np.arange(shape[0]).reshape(-1, 1, 1, 1)
            expected = [[number * np.prod(shape[1:])] for number in range(shape[0])]
            assert io.infer()["SUM"].tolist() == expected
        assert session_of(client).calls - before == len(shapes)


def test_a_shape_that_does_not_fit_changes_nothing(model):
    with model("simple_batch").lease(shapes={"INPUT0": (4, 16)}) as io:
        with refused("TENSOR_MISMATCH", "INPUT1", "320", "256"):
            io.reshape({"INPUT0": (2, 16), "INPUT1": (5, 16)})
        with refused("TENSOR_MISMATCH", "INPUT0", "[-1, 16]", "[8, 8]"):
            io.reshape({"INPUT0": (8, 8)})
        with refused("TENSOR_MISMATCH", "INPUT0", "320"):
            io["INPUT0"] = np.zeros((5, 16), np.int32)
        with refused("TENSOR_UNKNOWN", "INPUT7", "INPUT0"):
            io["INPUT7"]
        assert io.infer()["OUTPUT0"].shape == (4, 16)


def test_shapes_must_be_a_dict(model):
    with refused("INVALID_REQUEST", "shapes", "dict"):
        model("image_sum").lease(shapes=(1, 8, 8, 3))


def test_outputs_are_views_that_the_next_request_overwrites(model):
    with model("slow").lease() as io:
        first = io.infer(four(1))["OUTPUT0"]
        io.infer(four(2))
        assert first.tolist() == io["OUTPUT0"].tolist() == [2] * 4


def test_an_output_left_out_is_absent_not_the_last_frames(model):
    with model("moody").lease() as io:
        for value in (1, 2, 3, 3, 4):
            io["INPUT0"][:] = value
            result = io.infer()
            assert {name: array.item() for name, array in result.items()} == (
                {"OUTPUT0": value, "ODD": value} if value % 2 else {"OUTPUT0": value}
            )
        with refused("TENSOR_MISMATCH", "ODD", "did not return"):
            io["ODD"]


def test_optional_inputs_come_and_go(model):
    with model("optional").lease(shapes={"INPUT1": [4]}) as io:
        io["INPUT0"][:], io["INPUT1"][:] = 5, 1
        assert io.infer()["OUTPUT0"].tolist() == [6] * 4
        del io["INPUT1"]
        assert io.infer()["OUTPUT0"].tolist() == [5] * 4
        io["INPUT1"] = [2] * 4
        assert io.infer()["OUTPUT0"].tolist() == [7] * 4
        with refused("TENSOR_MISMATCH", "INPUT0", "not optional"):
            del io["INPUT0"]


@pytest.mark.parametrize("room", [{}, {"INPUT0": 64, "OUTPUT0": 64}])
def test_strings_are_assigned_with_or_without_room(model, room):
    with model("identity_bytes").lease(shapes={"INPUT0": [3]}, byte_sizes=room) as io:
        for strings in ([b"a\0", b"", b"c"], [b"d\0", b"", b"f"], [b"longer"]):
            io["INPUT0"] = strings
            assert io.infer()["OUTPUT0"].tolist() == strings
        with refused("TENSOR_MISMATCH", "BYTES", "Assign"):
            io["INPUT0"]
        if room:
            with refused("TENSOR_MISMATCH", "INPUT0", "104", "byte_sizes"):
                io["INPUT0"] = ["x" * 100]


def test_unbounded_outputs_of_a_lease_are_whole_each_time(model):
    with model("detector").lease() as io:
        kept = [io.infer({"COUNT": [count]})["LABELS"] for count in (3, 400_000, 0, 400_001)]
    for labels, count in zip(kept, (3, 400_000, 0, 400_001), strict=True):
        np.testing.assert_array_equal(labels, ints(count))


def test_one_models_output_is_the_next_ones_input_in_place(client, model, triton):
    detect = model("detector").lease(shapes={"BOXES": (1000, 4)}, outputs=["BOXES"])
    boxes = detect.infer({"COUNT": [900]})["BOXES"]
    sums, gate = model("box_sums"), triton.gate()
    classify = sums.lease(shapes={"BOXES": (1000, 4)}, inline=["BOXES"])
    for submit, part in ((sums.submit, boxes), (classify.submit, boxes[10:20])):
        gate.close()
        arrivals = gate.arrivals
        future = submit({"BOXES": part}, parameters=gate.parameters)
        gate.wait_for_arrival(arrivals + 1)
        assert [each.id for each in client.status().leases if each.pins] == [detect.leases[0].id]
        with refused("TIMEOUT", "earlier request"):
            detect.infer(timeout=0.01)
        gate.open()
        np.testing.assert_array_equal(future.result(DEADLINE)["SUMS"], part.sum(axis=1))
    strided = boxes[::2]
    np.testing.assert_array_equal(sums.infer({"BOXES": strided})["SUMS"], strided.sum(axis=1))


def test_an_output_can_be_fed_back_to_its_own_lease(model):
    with model("simple").lease() as io:
        io["INPUT0"][:], io["INPUT1"][:] = 0, 1
        result = io.infer()
        for _ in range(3):
            result = io.infer({"INPUT0": result["OUTPUT0"]})
        assert result["OUTPUT0"].tolist() == [[4] * 16]


def test_views_outlive_the_lease_and_never_show_later_data(client, model):
    slow = model("slow")
    with slow.lease() as io:
        kept = io.infer(four(1))["OUTPUT0"][1:].reshape(3, 1).T
    with refused("LEASE_UNKNOWN", "released"):
        io["INPUT0"]
    with refused("LEASE_UNKNOWN", "released"):
        io.infer()
    io.release()
    with slow.lease() as later:
        later.infer(four(2))
    client.close()
    assert kept.tolist() == [[1, 1, 1]]


def test_a_lease_refuses_a_model_that_has_changed(model, triton, wait_until):
    changing = model(triton.add_model("python_changing", identity_config("INT32", [4])))
    with changing.lease() as io:
        io.infer()
        triton.add_model("python_changing", identity_config("FP32", [4]))
        with refused("MODEL_CHANGED"):
            io.infer()
    with changing.lease() as io:
        assert io.infer()["OUTPUT0"].dtype == np.float32

    triton.add_model("python_changing", identity_config("FP32", [8]))
    wait_until(lambda: changing.lease()["INPUT0"].size == 8, "new leases to have the new shape")


def test_a_lease_is_not_pickled_by_mistake(client, model):
    for lease in (model("slow").lease(), client.lease(8)):
        with pytest.raises(TypeError, match="handle"):
            pickle.dumps(lease)
