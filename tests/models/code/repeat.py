"""A decoupled model that answers COUNT times, or until it is cancelled if COUNT is negative."""

import itertools
import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton
from scripted import Scripted, failure, pass_gate

# Triton can crash if it is cancelled while it writes. So unless an endless stream is given a pace,
# it soon slows down so much that not even a stall brings a response and a cancellation together.
PROMPT_RESPONSES = 3
SHORT_PAUSE = 0.01
LONG_PAUSE = 5.0


class TritonPythonModel(Scripted):
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            threading.Thread(target=self.stream, args=(request, sender), daemon=True).start()

    def stream(self, request, sender):
        began = time.monotonic()
        parameters = json.loads(request.parameters() or "{}")
        sent = 0
        event = "finished"
        try:
            for outputs in responses(self.admit(request), parameters, sender):
                if sender.is_cancelled():
                    event = "cancelled"
                    break
                # `send` drops unwanted outputs without the GIL, so it must not be their last owner.
                tensors = [triton.Tensor(name, array) for name, array in outputs.items()]
                sender.send(triton.InferenceResponse(tensors))
                sent += 1
        except ValueError as error:
            event = "failed"
            sender.send(failure(*error.args))
        self.note(began, event=event, id=request.request_id(), sent=sent)
        sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def responses(inputs, parameters, sender):
    settings = {name: array.item() for name, array in inputs.items()}
    endless = settings["COUNT"] < 0
    gap = parameters.get("gap_us", 0) / 1e6
    for index in itertools.count() if endless else range(settings["COUNT"]):
        if index == settings.get("FAIL_AT"):
            raise ValueError(f"failed at response {index}")
        if index == 1 and "second_gate" in parameters:
            pass_gate(Path(parameters["second_gate"]))
        yield {
            "INDEX": np.array([index], np.int32),
            "PAYLOAD": np.full(settings.get("SIZE", 4), index % 256, np.uint8),
        }
        if gap and (index + 1) % parameters.get("burst", 1) == 0:
            time.sleep(gap)
        elif endless and not gap:
            pause(SHORT_PAUSE if index + 1 < PROMPT_RESPONSES else LONG_PAUSE, sender)


def pause(seconds, sender):
    """A cancellation ends it early, but late enough to keep the final flag away from it."""
    end = time.monotonic() + seconds
    was_cancelled = False
    while not was_cancelled and (left := end - time.monotonic()) > 0:
        was_cancelled = sender.is_cancelled()
        time.sleep(min(left, 0.05))
