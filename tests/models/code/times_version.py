"""Its input times its version."""

from scripted import Scripted


class TritonPythonModel(Scripted):
    def compute(self, inputs, request):
        return {"OUTPUT0": inputs["INPUT0"] * self.version}
