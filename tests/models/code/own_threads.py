"""Is not decoupled, yet holds any number of requests and answers each from a thread of its own."""

import threading

import triton_python_backend_utils as triton
from scripted import Scripted


class TritonPythonModel(Scripted):
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            threading.Thread(target=self.reply, args=(request, sender), daemon=True).start()

    def reply(self, request, sender):
        sender.send(self.answer(request), flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def compute(self, inputs, request):
        return {"OUTPUT0": inputs["INPUT0"]}
