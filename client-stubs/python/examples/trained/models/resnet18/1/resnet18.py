"""Runs timm's ResNet-18 weights with torchvision in Triton's Python backend."""

from typing import Any

import torch
import torchvision
import triton_python_backend_utils as triton
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file


class TritonPythonModel:
    def initialize(self, _arguments: dict[str, str]) -> None:
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        self.network = torchvision.models.resnet18().eval().requires_grad_(False)
        self.network.load_state_dict(load_file(weights))

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        images = triton.get_input_tensor_by_name(request, "images").as_numpy()
        logits = self.network(torch.from_numpy(images))
        return triton.InferenceResponse([triton.Tensor("logits", logits.numpy())])
