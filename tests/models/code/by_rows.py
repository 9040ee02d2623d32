"""Returns its input, unless the parameter `fault` names a way to spoil a batch."""

import json

from scripted import Scripted

FULL_BATCH = 8


class TritonPythonModel(Scripted):
    def compute(self, inputs, request):
        rows = inputs["INPUT0"]
        fault = json.loads(request.parameters() or "{}").get("fault")
        if fault == "sums":
            return {"OUTPUT0": rows.sum(axis=0, keepdims=True, dtype=rows.dtype)}
        if fault == "fails" and len(rows) < FULL_BATCH:
            raise ValueError(f"{len(rows)} rows are too few")
        if fault == "narrows" and len(rows) < FULL_BATCH:
            return {"OUTPUT0": rows[:, :-1]}
        return {"OUTPUT0": rows}
