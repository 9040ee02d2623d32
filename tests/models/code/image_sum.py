"""The sum of each image's pixels."""

import numpy as np
from scripted import Scripted


class TritonPythonModel(Scripted):
    def compute(self, inputs, request):
        return {"SUM": inputs["IMAGES"].sum(axis=(1, 2, 3), dtype=np.int64).reshape(-1, 1)}
