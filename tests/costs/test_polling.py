"""`busy_poll` keeps the daemon awake while a reply is due, and for no longer than it says."""

import contextlib
from pathlib import Path

import tensorlease
from support import wait_until

SAMPLES = 50


def is_asleep(daemon):
    return Path(f"/proc/{daemon.pid}/stat").read_text().rpartition(") ")[2].startswith("S")


@contextlib.contextmanager
def reply_due(triton, daemon):
    triton.load("slow")
    gate = triton.gate()
    with tensorlease.connect(daemon.socket) as client:
        reply = client.model("slow").submit({"INPUT0": [7] * 4}, parameters=gate.parameters)
        gate.wait_for_arrival()
        yield
        gate.open()
        assert reply.result()["OUTPUT0"].tolist() == [7] * 4


def test_the_daemon_polls_until_the_reply_has_come(triton, make_daemon):
    daemon = make_daemon(http=True, config={"busy_poll": "1h"})
    with reply_due(triton, daemon):
        assert sum(is_asleep(daemon) for _ in range(SAMPLES)) < SAMPLES / 2
    wait_until(lambda: is_asleep(daemon), "the daemon to sleep")


def test_the_daemon_sleeps_for_a_reply_that_is_late(triton, make_daemon):
    daemon = make_daemon(http=True, config={"busy_poll": "1ms"})
    with reply_due(triton, daemon):
        wait_until(lambda: all(is_asleep(daemon) for _ in range(SAMPLES)), "the daemon to sleep")
