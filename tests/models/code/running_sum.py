"""The sum of a sequence's inputs. A model named adds_* adds the id to its last answer."""

import numpy as np
from scripted import Scripted, ends, starts


class TritonPythonModel(Scripted):
    def initialize(self, args):
        super().initialize(args)
        self.sums = {}

    def compute(self, inputs, request):
        sequence = request.correlation_id()
        if starts(request):
            self.sums[sequence] = 0
        self.sums[sequence] += inputs["INPUT0"].item()
        total = self.sums[sequence]
        if ends(request):
            del self.sums[sequence]
            if self.name.startswith("adds_"):
                total += as_number(sequence)
        return {"OUTPUT0": np.array([total], np.int32)}


def as_number(sequence_id):
    """A text id counts as the number that it spells, or else as its length."""
    if isinstance(sequence_id, str):
        sequence_id = int(sequence_id) if sequence_id.isdigit() else len(sequence_id)
    return sequence_id % 2**30
