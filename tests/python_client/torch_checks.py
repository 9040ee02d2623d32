"""CPU torch tensors. test_environments.py runs this file in the environment that has torch."""

import numpy as np
import torch

from python_client.helpers import refused


def test_this_is_numpy_1():
    assert np.__version__.startswith("1.26.")


def test_cpu_tensors_are_taken_as_they_are(model):
    identity = model("identity_fp32")
    plain = torch.arange(2000, dtype=torch.float32) % 256
    forms = [
        plain,
        plain.repeat_interleave(2)[::2],
        plain.clone().requires_grad_(),
        plain.to(torch.bfloat16),
        plain.to(torch.int64),
    ]
    for tensor in forms:
        assert identity.infer({"INPUT0": tensor})["OUTPUT0"].tolist() == plain.tolist()


def test_bfloat16_tensors_keep_their_bits(model):
    tensor = torch.tensor([0.1, -3e38, 1e-40], dtype=torch.bfloat16)
    got = model("identity_bf16").infer({"INPUT0": tensor})["OUTPUT0"]
    assert got.view(np.int16).tolist() == tensor.view(torch.int16).tolist()


def test_a_lossy_tensor_is_refused(model):
    with refused("TENSOR_MISMATCH", "INPUT0", "float32", "float64"):
        model("identity_fp32").infer({"INPUT0": torch.tensor([0.1], dtype=torch.float64)})


def test_torch_writes_a_lease_in_place_and_keeps_it_alive(model):
    identity = model("identity_fp32")
    with identity.lease(shapes={"INPUT0": [4]}) as io:
        tensor = torch.from_numpy(io["INPUT0"])
        torch.arange(4, dtype=torch.float32, out=tensor)
        assert io.infer()["OUTPUT0"].tolist() == [0, 1, 2, 3]
    with identity.lease(shapes={"INPUT0": [4]}) as io:
        io["INPUT0"][:] = 9
    assert tensor.tolist() == [0, 1, 2, 3]
