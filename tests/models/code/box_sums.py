"""The sum of each box's coordinates: a second stage for the detector."""

from scripted import Scripted


class TritonPythonModel(Scripted):
    def compute(self, inputs, request):
        return {"SUMS": inputs["BOXES"].sum(axis=1)}
