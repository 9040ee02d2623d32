"""What the tests of the Python client share."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import tensorlease
from support import DEADLINE, ROOT
from tensorlease import aio

PACKAGE = ROOT / "client-stubs/python"
PROGRAMS = Path(__file__).parent / "programs"
MIB = 1 << 20


def environment(daemon):
    paths = os.pathsep.join([str(PACKAGE / "src"), str(ROOT / "tests")])
    return {**os.environ, "PYTHONPATH": paths, "TENSORLEASE_SOCKET": daemon.socket}


def run(*command, env=None, timeout=DEADLINE):
    """Runs a program that must succeed, and returns it with its output."""
    command = list(map(str, command))
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done


def run_python(daemon, *arguments):
    """Runs Python against a daemon, and returns its lines. It must not complain, even at exit."""
    done = run(sys.executable, *arguments, env=environment(daemon))
    assert done.stderr == "", done.stderr
    return done.stdout.splitlines()


@contextlib.contextmanager
def refused(reason, *words):
    """Expects an error for this reason, whose message has all of these words."""
    with pytest.raises(tensorlease.Error) as caught:
        yield caught
    assert caught.value.reason == reason, caught.value
    for word in words:
        assert word in str(caught.value), f"no {word!r} in: {caught.value}"


@contextlib.contextmanager
def interrupt_when(wait):
    """Sends this thread a real SIGINT once `wait` has returned, and expects it."""

    def send():
        wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    sender = threading.Thread(target=send)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            sender.start()
            yield caught
    finally:
        sender.join()
        signal.signal(signal.SIGINT, handler)


def ints(size, start=0):
    return np.arange(start, start + size, dtype=np.int32)


def four(value):
    """The inputs of `slow`."""
    return {"INPUT0": np.full(4, value, np.int32)}


def step(value):
    """The inputs of the models that take one number."""
    return {"INPUT0": [value]}


def session_of(client):
    return next(each for each in client.status().sessions if each.id == client.session_id)


def held(client):
    """The ids of the leases that a client has in use."""
    return [each.id for each in client.leases() if not each.pooled and each.state != "draining"]


def registrations(client):
    return client.status().counters.registrations


def time_out(infer, gate, *arguments):
    """Makes a request time out while the model holds it at the gate."""
    timeout, arrivals = 0.05, gate.arrivals
    while gate.arrivals == arrivals:  # On a loaded machine it may expire before it is sent.
        with refused("TIMEOUT") as caught:
            infer(*arguments, timeout=timeout, parameters=gate.parameters)
        if caught.value.outcome == "UNKNOWN" and "did not answer" not in str(caught.value):
            gate.wait_for_arrival(arrivals + 1)
        timeout *= 2


def abandon(io, gate):
    """Cancels a lease's request while the model holds it at the gate."""
    arrivals = gate.arrivals
    future = io.submit(parameters=gate.parameters)
    gate.wait_for_arrival(arrivals + 1)
    assert future.cancel()


def run_async(daemon, test, *names):
    """Runs `await test(client, *models)` on a new loop, on which nothing may go wrong unseen."""

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, what: unseen.append(what))
        async with aio.connect(daemon.socket) as client:
            await test(client, *[await client.model(name) for name in names])

    unseen = []
    daemon.triton.load(*names)
    asyncio.run(main())
    assert unseen == []


def readme_example():
    return (PACKAGE / "README.md").read_text().split("```python\n")[1].split("```")[0]


def is_mapped(path):
    return path in Path("/proc/self/maps").read_text().split()
