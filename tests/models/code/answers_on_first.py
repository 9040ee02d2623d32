"""Returns the input of each step of a sequence as a response to the sequence's first request."""

import triton_python_backend_utils as triton
from scripted import Scripted, ends, response, starts

FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel(Scripted):
    def initialize(self, args):
        super().initialize(args)
        self.first = {}

    def execute(self, requests):
        for request in requests:
            sequence, sender = request.correlation_id(), request.get_response_sender()
            if starts(request):
                self.first[sequence] = sender
            self.first[sequence].send(response({"OUTPUT0": self.admit(request)["INPUT0"]}))
            if not starts(request):
                sender.send(flags=FINAL)
            if ends(request):
                self.first.pop(sequence).send(flags=FINAL)
