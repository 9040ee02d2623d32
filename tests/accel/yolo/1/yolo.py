import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        row = triton.get_input_tensor_by_name(request, "images").as_numpy()[0, 0, 320]
        predictions = np.zeros((1, 84, 8400), np.float32)
        predictions[0, :4, -5:] = 100 + 300 * row[:20].reshape(4, 5)
        predictions[0, 4:9, -5:] = np.diag(0.5 + row[20:25] / 2)
        return triton.InferenceResponse([triton.Tensor("output0", predictions)])
