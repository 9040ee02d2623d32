"""How often it has run."""

import numpy as np
from scripted import Scripted


class TritonPythonModel(Scripted):
    def compute(self, inputs, request):
        return {"RUNS": np.array([self.runs], np.int64)}
