"""Returns its input, leaves an output out if that is even, and fails if it is negative."""

from scripted import Scripted


class TritonPythonModel(Scripted):
    def compute(self, inputs, request):
        value = inputs["INPUT0"]
        if value.item() < 0:
            raise ValueError(f"{value.item()} is negative")
        return {"OUTPUT0": value, "ODD": value} if value.item() % 2 else {"OUTPUT0": value}
