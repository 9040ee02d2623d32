"""Plain inference with inputs that are too large to go inline, when shared memory is full."""

import asyncio
import contextlib

import numpy as np
import pytest

import tensorlease
from conformance.tensors import image, noise
from python_client.helpers import MIB, refused
from support import DEADLINE, wait_until

MORE_THAN_THE_SHARED_THREADS = 34


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(config={"limits": {"total": {"memory": "66MiB"}}})


def test_a_result_that_is_kept_is_not_waited_for(model):
    sums, huge = model("image_sum"), image(65 * MIB)
    kept = model("identity_uint8").infer({"INPUT0": noise(MIB)}, shapes={"OUTPUT0": [MIB]})
    with refused("OUT_OF_MEMORY", "limits.total.memory is 66 MiB"):
        sums.infer(huge)
    del kept

    def is_answered():
        with contextlib.suppress(tensorlease.Error):
            return sums.infer(huge)["SUM"].item() == huge["IMAGES"].size

    wait_until(is_answered)


def test_tasks_that_wait_for_room_leave_threads_for_others(run, triton):
    async def test(_, sums, identity):
        huge, large = image(65 * MIB), noise(100_000)
        crowd = [asyncio.create_task(sums.infer(huge)) for _ in range(MORE_THAN_THE_SHARED_THREADS)]
        await asyncio.to_thread(gate.wait_for_arrival)
        result = await identity.infer({"INPUT0": large}, timeout=DEADLINE)
        np.testing.assert_array_equal(result["OUTPUT0"], large)
        for task in crowd:
            task.cancel()
        await asyncio.wait(crowd)

    with triton.gate("image_sum") as gate:
        run(test, "image_sum", "identity_uint8")
