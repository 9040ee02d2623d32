"""Returns each INPUTx as OUTPUTx."""

from scripted import Scripted


class TritonPythonModel(Scripted):
    def compute(self, inputs, request):
        return {name.replace("INPUT", "OUTPUT"): array for name, array in inputs.items()}
