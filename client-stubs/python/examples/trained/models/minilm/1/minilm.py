"""Runs all-MiniLM-L6-v2 with onnxruntime in Triton's Python backend."""

from typing import Any

import onnxruntime
import triton_python_backend_utils as triton
from huggingface_hub import hf_hub_download

OUTPUT = "last_hidden_state"


class TritonPythonModel:
    def initialize(self, _arguments: dict[str, str]) -> None:
        weights = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        self.session = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        [vectors] = self.session.run([OUTPUT], inputs)
        return triton.InferenceResponse([triton.Tensor(OUTPUT, vectors)])
