"""A native model that runs a kernel on the leases themselves."""

import numpy as np
import pytest

from cuda.harness.client import AUTO, CUDA, HOST, Refused, span
from cuda.harness.kernel_app import KernelApp

SHAPE = np.array([2, 3], np.int32)
VALUES = np.arange(4, dtype=np.float32)


@pytest.fixture
def shaped(cuda):
    """A daemon whose `add_one` also takes a shape tensor, and refuses it in GPU memory."""
    return cuda.daemon(cuda.own_triton(shape_tensor=True))


def test_it_gives_right_answers_from_either_memory(cuda):
    app = cuda.spawn(KernelApp, cuda.daemon(cuda.own_triton()).socket)
    for memory in ("cuda", "host"):
        for count in (1, 257, 1_000_000):
            assert app.add_one(memory, count) == [(memory, "")]


def test_a_layout_never_puts_a_shape_tensor_on_a_gpu(cuda, shaped):
    client = cuda.client(shaped)
    bounds = [{"name": name, "shape": [4]} for name in ("INPUT0", "OUTPUT0")]
    for memory in (HOST, AUTO, CUDA):
        response = client.lease_layout("add_one", memory, tensors=bounds)
        values, shape = response.layout.inputs
        assert shape.HasField("slice") == (memory == HOST)

    def infer(**content):
        inputs = [{"name": "INPUT0", "shape": [4], "slice": values.slice}]
        inputs.append({"name": "SHAPE", "shape": [2], **content})
        return client.call("Infer", model="add_one", inputs=inputs).outputs[0].data

    client.store(values.slice, VALUES.tobytes())
    assert infer(data=SHAPE.tobytes()) == (VALUES + 1).tobytes()
    with pytest.raises(Refused, match="must be in CPU memory"):
        infer(slice=span(client.lease(), size=SHAPE.nbytes))


def test_the_python_client_keeps_shape_tensors_on_the_host(cuda, shaped):
    app = cuda.spawn(KernelApp, shaped.socket)
    assert app.add_one("cuda", SHAPE=SHAPE) == [("cuda", ""), ("host", "")]
    answer = app.add_one_to_gpu_arrays(INPUT0=VALUES, SHAPE=SHAPE)
    np.testing.assert_array_equal(answer, VALUES + 1)
