"""As many boxes as asked for, so that only the model knows the size of its outputs."""

import numpy as np
from scripted import Scripted


class TritonPythonModel(Scripted):
    def compute(self, inputs, request):
        count = inputs["COUNT"].item()
        return {
            "BOXES": np.arange(4 * count, dtype=np.int32).astype(np.float32).reshape(count, 4),
            "LABELS": np.arange(count, dtype=np.int32),
            "RUNS": np.array([self.runs], np.int64),
        }
