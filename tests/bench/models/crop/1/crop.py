"""Makes ResNet's input of the middle of a BGR frame of 1080p."""

import numpy as np
import triton_python_backend_utils as triton

MEAN = np.float32([0.485, 0.456, 0.406])
DEVIATION = np.float32([0.229, 0.224, 0.225])


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        frame = triton.get_input_tensor_by_name(request, "frame").as_numpy()
        pixels = frame[92:988:4, 512:1408:4, ::-1] / np.float32(255)
        images = ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[np.newaxis]
        return triton.InferenceResponse([triton.Tensor("images", np.ascontiguousarray(images))])
