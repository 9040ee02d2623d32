"""Counts down from INPUT0 to 1. Triton schedules the request anew for each response."""

import numpy as np
import triton_python_backend_utils as triton
from scripted import Scripted, response


class TritonPythonModel(Scripted):
    def initialize(self, args):
        super().initialize(args)
        self.left = {}

    def execute(self, requests):
        for request in requests:
            sequence, sender = request.correlation_id(), request.get_response_sender()
            left = self.left.pop(sequence, None) or self.admit(request)["INPUT0"].item()
            answer = response({"OUTPUT0": np.array([left], np.int32)})
            if left > 1:
                self.left[sequence] = left - 1
                request.set_release_flags(triton.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
                sender.send(answer)
            else:
                sender.send(answer, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
