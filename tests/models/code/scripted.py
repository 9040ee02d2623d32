"""What all Python test models share: a journal, gates, delays and failures on request."""

import json
import os
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

CONTROL = Path(os.environ["TENSORLEASE_TEST_CONTROL"])
MOST_VALUES_IN_JOURNAL = 16


class Scripted:
    """A model that defines `compute`, from a dict of input arrays to one of output arrays."""

    def initialize(self, args):
        self.name = args["model_name"]
        self.version = int(args["model_version"])
        self.runs = 0
        self.mended = "mended" in json.loads(args["model_config"]).get("parameters", {})

    def compute(self, inputs, request):
        raise NotImplementedError

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        try:
            return response(self.compute(self.admit(request), request))
        except ValueError as error:
            return failure(*error.args)

    def admit(self, request):
        """Notes the request, holds it for as long as the test asks, and returns its inputs."""
        self.runs += 1
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        parameters = json.loads(request.parameters() or "{}")
        self.note(
            event="request",
            id=request.request_id(),
            parameters=parameters,
            sequence=request.correlation_id(),
            start=starts(request),
            end=ends(request),
            inputs={name: few_values(array) for name, array in inputs.items()},
        )
        pass_gate(CONTROL / f"{self.name}.gate")
        if "gate" in parameters and not self.mended:
            pass_gate(Path(parameters["gate"]))
        if "delay_ms" in parameters:
            time.sleep(parameters["delay_ms"] / 1000)
        if "fail" in parameters:
            raise ValueError(parameters["fail"], parameters.get("fail_code", "INTERNAL"))
        return inputs

    def note(self, began=None, **entry):
        """The harness shows the entry only to the test that was running when its work `began`."""
        entry["began"] = began or time.monotonic()
        with (CONTROL / f"{self.name}.journal").open("a") as journal:
            journal.write(json.dumps(entry, default=repr) + "\n")


def starts(request):
    return bool(request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)


def ends(request):
    return bool(request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)


def response(outputs):
    tensors = [triton.Tensor(name, np.ascontiguousarray(array)) for name, array in outputs.items()]
    return triton.InferenceResponse(tensors)


def failure(message, code="INTERNAL"):
    error = triton.TritonError(message, getattr(triton.TritonError, code))
    return triton.InferenceResponse(error=error)


def few_values(array):
    return array.tolist() if array.size <= MOST_VALUES_IN_JOURNAL else None


def pass_gate(gate):
    if gate.exists():
        with (gate / "arrivals").open("ab") as arrivals:
            arrivals.write(b".")
        while (gate / "closed").exists():
            time.sleep(0.005)
