"""The sum and the difference of two inputs. A missing second input counts as zero."""

from scripted import Scripted


class TritonPythonModel(Scripted):
    def compute(self, inputs, request):
        first, second = inputs["INPUT0"], inputs.get("INPUT1", 0)
        return {"OUTPUT0": first + second, "OUTPUT1": first - second}
