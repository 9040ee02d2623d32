"""Interrupts `submit().result()` hundreds of times, by real signals, and goes on each time."""

import random
import signal

import tensorlease

model = tensorlease.connect().model("echo")
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(400):
    assert model.submit({"INPUT0": [turn]}).result(30)["OUTPUT0"].item() == turn
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 3e-4))
        while True:
            model.submit({"INPUT0": [0]}).result(30)
    except KeyboardInterrupt:
        pass
print("whole")
