"""A program that runs `add_one` through the Python client. Make it with `cuda.spawn`."""

import contextlib
import ctypes
import os
import random
import threading

import numpy as np

import tensorlease
from support import DEADLINE


class KernelApp:
    def __init__(self, socket, uid=None):
        if uid is not None:
            ctypes.CDLL("libcuda.so.1")  # That user may be unable to reach it.
            os.setgid(uid)
            os.setuid(uid)
        self._client = tensorlease.connect(socket)
        self._model = self._client.model("add_one", wait=DEADLINE)
        self._answers = {"right": 0, "wrong": 0}
        self._in_flight = None

    def add_one(self, memory, count=1000, **inputs):
        """Checks one answer, and gives the leases' kinds of memory and reasons to fall back."""
        values = np.arange(count, dtype=np.float32) + random.randrange(1000)
        with self._lease(memory, count) as io:
            answer = np.asarray(io.infer({"INPUT0": values, **inputs})["OUTPUT0"])
            assert np.array_equal(answer, values + 1), "a wrong answer"
            return [(lease.memory, lease.fallback_reason) for lease in io.leases]

    def add_one_to_gpu_arrays(self, **inputs):
        """Gives `model.infer` each input in GPU memory."""
        on_gpu = {}
        for name, array in inputs.items():
            lease = self._client.lease(array.nbytes, memory="cuda")
            on_gpu[name] = lease.array(array.dtype, array.shape)
            on_gpu[name].copy_from(array)
        return self._model.infer(on_gpu)["OUTPUT0"]

    def begin_long_request(self, count, launches):
        self._in_flight = self._lease("cuda", count).submit(parameters={"launches": launches})

    def keep_busy(self):
        """Goes on with leases of any size until it is killed, whatever fails."""
        threading.Thread(target=self._work, daemon=True).start()

    def answers(self):
        return self._answers

    def _lease(self, memory, count):
        return self._model.lease(shapes={"INPUT0": [count], "OUTPUT0": [count]}, memory=memory)

    def _work(self):
        while True:
            try:
                with contextlib.suppress(tensorlease.Error):
                    self.add_one("cuda", random.choice([1, 1000, 300_000, 1_000_000]))
                    self._answers["right"] += 1
                    if random.random() < 0.5:
                        self._client.trim()
            except AssertionError:
                self._answers["wrong"] += 1
