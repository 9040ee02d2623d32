"""A KeyboardInterrupt, wherever it lands, corrupts nothing and frees no slice early."""

import concurrent.futures
import contextlib
import itertools
import os
import queue
import sys
import threading
import time

import numpy as np
import pytest

import tensorlease
from python_client.helpers import (
    PROGRAMS,
    four,
    held,
    interrupt_when,
    ints,
    refused,
    run_python,
    step,
)
from support import DEADLINE
from tensorlease._connection import Connection

SOURCE = os.path.dirname(tensorlease.__file__)


def is_ours(frame):
    """Whether it is the library's code, or the standard library's on its behalf."""
    name = frame.f_code.co_filename
    if name.startswith(SOURCE) or name == concurrent.futures._base.__file__:
        return True
    return name == threading.__file__ and is_ours(frame.f_back)


def interrupted_at(point, action):
    """Raises at the nth place in the library where Python looks for signals. Says if it did."""
    points = itertools.count()

    def profile(frame, event, _):
        ours = is_ours(frame)
        is_generator = frame.f_code.co_name == "<genexpr>"  # Also entered when it is collected.
        if ours and not is_generator and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_in_mid_inference_leaves_the_lease_pinned_and_the_client_whole(model, triton):
    slow, gate = model("slow"), triton.gate()
    with slow.lease() as io:
        with interrupt_when(gate.wait_for_arrival):
            io.infer(four(1), parameters=gate.parameters)
        assert slow.infer(four(2))["OUTPUT0"].tolist() == [2] * 4
        with refused("TIMEOUT", "earlier request"):
            io.infer(four(3), timeout=0.01)
        gate.open()
        assert io.infer(four(4))["OUTPUT0"].tolist() == [4] * 4


def test_a_lease_in_the_reply_to_an_interrupted_call_is_released(client, daemon, wait_until):
    def interrupt_once_it_has_come(frame, event, _):
        if event == "return" and frame.f_code.co_name == "_receive":
            assert daemon.files()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt_once_it_has_come)
        client.lease(100)
    wait_until(lambda: not daemon.files(), "the lease that no one took to go")


@pytest.mark.parametrize("way", ["io.infer", "io.submit", "model.infer", "model.submit"])
def test_an_interrupt_at_any_point_spoils_no_later_answer(client, model, wait_until, way):
    identity, bound = model("identity_int32"), {"OUTPUT0": [2000]}
    io = identity.lease(shapes={"INPUT0": [2000], **bound})
    run = {
        "io.infer": lambda inputs: io.infer(inputs, timeout=DEADLINE),
        "io.submit": lambda inputs: io.submit(inputs, timeout=DEADLINE).result(DEADLINE),
        "model.infer": lambda inputs: identity.infer(inputs, shapes=bound),
        "model.submit": lambda inputs: identity.submit(inputs, shapes=bound).result(DEADLINE),
    }[way]
    for point in itertools.count():
        np.testing.assert_array_equal(
            run({"INPUT0": ints(2000, point)})["OUTPUT0"], ints(2000, point)
        )
        if not interrupted_at(point, lambda: run({"INPUT0": -ints(2000)})):
            break
    assert point > 20
    io.release()
    wait_until(lambda: not held(client), "every lease to return to the pool")


def test_an_interrupt_while_a_result_is_awaited_leaves_the_future_usable(model, triton):
    slow, gate = model("slow"), triton.gate()

    def wait_a_moment():
        with contextlib.suppress(concurrent.futures.TimeoutError):
            future.result(0.001)

    for point in itertools.count():
        gate.close()
        future = slow.submit(four(point), parameters=gate.parameters)
        was_interrupted = interrupted_at(point, wait_a_moment)
        gate.open()
        assert future.result(DEADLINE)["OUTPUT0"][0] == point
        if not was_interrupted:
            break
    assert point > 3


def test_an_interrupt_at_any_point_loses_no_slot_of_a_ring(model):
    ring = model("echo").ring(1, shapes={"INPUT0": [4]})
    for point in itertools.count():
        if not interrupted_at(point, lambda: ring.acquire(DEADLINE).release()):
            break
    with ring.acquire(DEADLINE), refused("TIMEOUT"):
        ring.acquire(0.05)
    assert point > 20


@pytest.mark.parametrize("way", ["infer", "submit"])
def test_an_interrupt_at_any_point_of_a_step_leaves_no_sequence_open(model, way):
    one_slot = model("running_sum")

    def take_a_step():
        outcome = getattr(track, way)(step(1))
        return outcome.result(DEADLINE) if way == "submit" else outcome

    for point in itertools.count():
        with one_slot.sequence() as track:
            assert track.infer(step(10), timeout=DEADLINE)["OUTPUT0"].item() == 10
            if not interrupted_at(point, take_a_step):
                break
    assert point > 20


def test_real_signals_at_random_instants_deadlock_nothing(daemon, triton):
    triton.load("echo")
    assert run_python(daemon, PROGRAMS / "interrupted.py") == ["whole"]


def test_an_interrupt_just_before_the_greeting_logs_nothing(daemon, monkeypatch, caplog):
    start, greeters = Connection.start, queue.Queue()

    def start_once_closed(connection, *arguments):
        greeters.put(threading.current_thread())
        while connection.end is None:
            time.sleep(0.001)
        return start(connection, *arguments)

    def wait_for_the_greeting():
        greeters.put(greeters.get(timeout=DEADLINE))

    monkeypatch.setattr(Connection, "start", start_once_closed)
    with interrupt_when(wait_for_the_greeting):
        tensorlease.connect(daemon.socket)
    greeters.get().join(DEADLINE)
    assert not caplog.records
