"""GPU clients are killed at random instants, and so is Triton."""

import random
import time

from cuda.harness.kernel_app import KernelApp
from cuda.harness.machine import REHEARSAL
from support import wait_until

CLIENTS = 3


def wait_for_more_answers(app):
    before = app.answers()["right"]
    wait_until(lambda: app.answers()["right"] > before, "another right answer")
    assert app.answers()["wrong"] == 0


def test_every_answer_is_right_and_all_memory_comes_back(cuda):
    triton = cuda.own_triton()
    daemon = cuda.daemon(triton)

    def start():
        app = cuda.spawn(KernelApp, daemon.socket)
        app.keep_busy()
        return app

    def end(apps):
        for app in apps:
            wait_for_more_answers(app)
            app.kill()
        daemon.wait_until_empty()

    end([start()])  # The contexts of the daemon and Triton are made by now.
    before = cuda.used_bytes()

    apps = [start() for _ in range(CLIENTS)]
    kills = 4 if cuda.emulation or REHEARSAL else 16
    for turn in range(kills):
        victim = apps.pop(0)
        wait_for_more_answers(victim)
        time.sleep(random.uniform(0, 0.05))
        victim.kill()
        if turn == kills // 2:
            triton.restart()
        apps.append(start())
    end(apps)

    wait_until(lambda: cuda.used_bytes() <= before + cuda.slack, "the GPU's memory to be freed")
    assert not daemon.status().get("cuda_unavailable")
