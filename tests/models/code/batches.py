"""Returns each INPUTx as OUTPUTx, and notes how many requests each batch has."""

import json
import time

from scripted import Scripted


class TritonPythonModel(Scripted):
    def execute(self, requests):
        self.note(event="batch", width=len(requests))
        time.sleep(json.loads(requests[0].parameters() or "{}").get("batch_ms", 0) / 1000)
        return super().execute(requests)

    def compute(self, inputs, request):
        return {name.replace("INPUT", "OUTPUT"): array for name, array in inputs.items()}
