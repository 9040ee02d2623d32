"""A KeyboardInterrupt, wherever it lands, corrupts nothing and frees no slice early."""

import contextlib
import itertools
import os
import queue
import signal
import sys
import threading
import time

import numpy as np
import pytest

import tensorlease
from python_client.helpers import four, held, ints, refused
from support import DEADLINE
from tensorlease._lane import Lane

SOURCE = os.path.dirname(tensorlease.__file__)


@contextlib.contextmanager
def interrupt_when(wait):
    """Sends this thread a real SIGINT once `wait` has returned, and expects it."""

    def send():
        wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    sender = threading.Thread(target=send)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sender.start()
            yield
    finally:
        sender.join()
        signal.signal(signal.SIGINT, handler)


def interrupted_at(point, action):
    """Raises at the nth place in the library where Python looks for signals. Says if it did."""
    points = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_code.co_filename.startswith(SOURCE)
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


def test_a_lease_in_the_reply_to_an_interrupted_call_is_released(client, daemon, model, wait_until):
    def interrupt_once_it_has_come(frame, event, _):
        if event == "return" and frame.f_code.co_name == "_receive":
            assert daemon.files()
            raise KeyboardInterrupt

    detector = model("detector")
    detector.infer({"COUNT": [1]})
    client.trim()
    for call in (lambda: detector.infer({"COUNT": [500_000]}), lambda: client.lease(100)):
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupt_once_it_has_come)
            call()
        wait_until(lambda: not daemon.files(), "the lease that no one took to go")


@pytest.mark.parametrize("way", ["io.infer", "io.submit", "model.infer", "model.submit"])
def test_an_interrupt_at_any_point_spoils_no_later_answer(client, model, wait_until, way):
    identity, bound = model("identity_int32"), {"OUTPUT0": [2000]}
    io = identity.lease(shapes={"INPUT0": [2000], **bound})
    run = {
        "io.infer": lambda inputs: io.infer(inputs, timeout=DEADLINE),
        "io.submit": lambda inputs: io.submit(inputs, timeout=DEADLINE).result(),
        "model.infer": lambda inputs: identity.infer(inputs, shapes=bound),
        "model.submit": lambda inputs: identity.submit(inputs, shapes=bound).result(),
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


def test_an_interrupt_just_before_the_greeting_logs_nothing(daemon, monkeypatch, caplog):
    start, greeters = Lane.start, queue.Queue()

    def start_once_closed(lane, *arguments):
        greeters.put(threading.current_thread())
        while lane.end is None:
            time.sleep(0.001)
        return start(lane, *arguments)

    def wait_for_the_greeting():
        greeters.put(greeters.get(timeout=DEADLINE))

    monkeypatch.setattr(Lane, "start", start_once_closed)
    with interrupt_when(wait_for_the_greeting):
        tensorlease.connect(daemon.socket)
    greeters.get().join(DEADLINE)
    assert not caplog.records
