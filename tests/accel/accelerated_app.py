"""An `App` under the accelerator, for a test to steer from another process."""

import contextlib
import os
import threading

import gevent
import numpy as np
from tritonclient.utils import InferenceServerException

import tensorlease.accel
from accel.app import MIB, App, describe
from support import wait_until
from tensorlease.accel import _routing


class AcceleratedApp(App):
    def __init__(self, kind, url, **options):
        tensorlease.accel.install()
        super().__init__(kind, url, **options)
        self._answers = []

    def _matrix(self, value, parameters=None):
        inputs = self.inputs(INPUT0=np.full((MIB // 1024, 512), value, np.float32))
        return {"model_name": "matrix", "inputs": inputs, "parameters": parameters}

    def infer_matrix(self, value, parameters=None, **options):
        """The one value of the answer, or the error."""
        try:
            return _value_of(self.call("infer", **self._matrix(value, parameters), **options))
        except Exception as error:
            return describe(error)

    def refill_one_input(self, values):
        """Each fill is followed by one that is refused, which must change nothing."""
        [self._kept] = self.inputs(IMAGES=np.zeros((1, 512, 512, 3), np.uint8))
        sums = []
        for value in values:
            self._kept.set_data_from_numpy(np.full((1, 512, 512, 3), value, np.uint8))
            with contextlib.suppress(InferenceServerException):
                self._kept.set_data_from_numpy(np.zeros((2, 512, 512, 3), np.uint8))
            sums.append(self.call("infer", "image_sum", [self._kept]).as_numpy("SUM").item())
        return sums

    def detect(self, count):
        inputs = self.inputs(COUNT=np.array([count], np.int32))
        return len(self.call("infer", "detector", inputs).as_numpy("BOXES"))

    def both_reach_the_model(self, gate):
        requests = [
            {
                "model_name": "own_threads",
                "inputs": self.inputs(INPUT0=np.array([value], np.int32)),
                "parameters": gate.parameters,
            }
            for value in (1, 2)
        ]

        def open_when_both_wait():
            gate.wait_for_arrival(2)
            gate.open()

        threading.Thread(target=open_when_both_wait).start()
        return [_value_of(result) for result in self.at_once(requests)]

    def _note(self, result, error):
        self._answers.append(describe(error) if error else _value_of(result))

    def start_stream(self, **options):
        self.client.start_stream(self._note, **options)

    def start_stalled_stream(self):
        """Its callback does not return until `finish_stalled_stream`."""
        self._may_go_on = threading.Event()

        def note(result, error):
            self._note(result, error)
            self._may_go_on.wait()

        self.client.start_stream(note)

    def finish_stalled_stream(self):
        self._may_go_on.set()
        self.client.stop_stream()
        return self._answers

    def send_step(self, value, **options):
        inputs = self.inputs(INPUT0=np.array([value], np.int32))
        self.client.async_stream_infer("running_sums", inputs, sequence_id=9, **options)

    def send_matrix(self, value, parameters=None):
        self.client.async_stream_infer(**self._matrix(value, parameters))

    def submit_matrix(self, value, parameters=None):
        self._context = self.client.async_infer(
            callback=self._note, **self._matrix(value, parameters)
        )

    def cancel(self):
        self._context.cancel()

    def answers(self, count):
        wait_until(lambda: len(self._answers) >= count, f"{count} answers")
        return self._answers

    def stream_around(self, gate):
        """A stream of three requests, of which the second waits at the gate."""
        requests = [self._matrix(1), self._matrix(2, gate.parameters), self._matrix(3)]
        return [_value_of(result) for result in self.stream(requests)]

    def stream_rows(self, model, counts):
        """How many rows each answer has, for a stream of requests with those many."""
        inputs = [self.inputs(INPUT0=np.ones((count, 600), np.float32)) for count in counts]
        results = self.stream([{"model_name": model, "inputs": each} for each in inputs])
        return [len(result.as_numpy("OUTPUT0")) for result in results]

    def attempt_in(self, inputs, outputs, *, on_stream=False):
        request = {"model_name": "simple", **self.request_in(inputs, outputs)}
        return (
            describe(self.stream([request])[0]) if on_stream else self.attempt("infer", **request)
        )

    def child_keeps_an_answer(self):
        """Whether a child's array stays as it is, while its parent drops it and goes on."""
        for _ in range(2):
            kept = self.call("infer", **self._matrix(7)).as_numpy("OUTPUT0")
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(int((kept != 7).any()))
        del kept
        answers = [self.infer_matrix(value) for value in range(5)]
        os.close(writer)
        os.close(reader)
        return os.waitpid(child, 0)[1] == 0 and answers == list(range(5))

    def add_in_a_child(self, region):
        if (child := os.fork()) == 0:
            try:
                gevent.reinit()  # Or its resolver waits for the parent's threads.
                os._exit(self.add_in_region(region, 4, 3, client=self.connect())[0])
            finally:
                os._exit(255)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def has_the_daemon(self):
        return _routing.session_in_use() is not None

    def region_names(self):
        status = self.call("get_system_shared_memory_status")
        return [each["name"] for each in status] if self.is_http else list(status.regions)


def _value_of(result):
    [value] = np.unique(result.as_numpy("OUTPUT0")).tolist()
    return value
