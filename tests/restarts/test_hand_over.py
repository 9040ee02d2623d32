"""SIGUSR2: the daemon finishes what it has begun, and leaves the rest to its successor."""

import collections
import concurrent.futures
import contextlib
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import tensorlease
from api.client import SECOND_US, Client, refused
from api.lane_wire import LaneWire
from api.routes import both_framings, both_ports
from api.sequences import Track, steps_seen
from api.tensors import assert_same
from api.unsettled import assert_unsettled
from api.wire import Refusal
from support import DEADLINE, wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["slow", "running_sum", "running_sums", "repeat"]


def signal_hand_over(daemon):
    daemon.send_signal(signal.SIGUSR2)
    wait_until(lambda: "handing over" in daemon.log())


@both_framings
def test_a_hand_over_serves_on_until_requests_have_finished(client, daemon, connect, resume, gate):
    lease = client.lease()
    call = client.hold(gate, "slow", **lease.io(1))
    registrations = daemon.registrations()
    signal_hand_over(daemon)
    newcomer = connect(daemon)
    newcomer.assert_works()
    newcomer.close()
    wait_until(lambda: daemon.registrations() == registrations)

    gate.open()
    assert_same(client.finish(call)["OUTPUT0"], [1] * 4)
    assert daemon.wait() == 0
    assert (daemon.files(), daemon.registrations()) == ([lease.path], registrations)
    daemon.start()
    resume(client).assert_works(lease)


def test_a_slow_request_that_comes_later_holds_up_only_its_own_model(client, daemon, triton, gate):
    first = client.hold(gate, "slow", {"INPUT0": [1] * 4})
    signal_hand_over(daemon)
    later_gate = triton.gate()
    later = client.hold(later_gate, "slow", {"INPUT0": [2] * 4})
    gate.open()
    first.result()

    def is_held():
        try:
            client.infer("slow", {"INPUT0": [3] * 4}, timeout_us=SECOND_US)
        except Refusal as refusal:
            return (refusal.reason, refusal.error.outcome) == ("TIMEOUT", pb.OUTCOME_NOT_RUN)
        return False

    wait_until(is_held)
    held = client.start_infer("slow", {"INPUT0": [4] * 4})
    client.assert_works()
    later_gate.open()
    assert_same(client.finish(later)["OUTPUT0"], [2] * 4)
    with refused("SHUTTING_DOWN") as error:
        held.result()
    assert (error.outcome, error.settled, error.retryable) == (pb.OUTCOME_NOT_RUN, True, True)
    assert daemon.wait() == 0


def test_a_start_that_waits_for_a_slot_lets_the_slots_holder_go_on(client, daemon, gate):
    holder, waiter = (Track(client, "running_sum", handle=handle) for handle in (1, 2))
    holder.step(1, start=True)
    first = client.hold(gate, "slow", {"INPUT0": [1] * 4})
    signal_hand_over(daemon)
    start = client.submit(**waiter.fields(5, start=True, end=True))
    gate.open()
    first.result()

    # By now the daemon has found the start slow.
    assert not client.call("Ready", model="absent", wait_us=SECOND_US).ready
    assert holder.step(2, end=True) == 3
    assert client.finish(start)["OUTPUT0"].item() == 5
    assert daemon.wait() == 0


@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "10m"}])
def test_a_long_stream_does_not_keep_the_others_waiting(client, daemon):
    stream = client.stream("repeat", {"COUNT": [-1]})
    next(stream)
    answered = []
    stop = threading.Event()

    def infer(model):
        while not stop.is_set():
            assert model.infer({"INPUT0": [len(answered)]})["OUTPUT0"] == len(answered)
            answered.append(time.monotonic())

    def wait_for_answer_after(moment):
        wait_until(lambda: inferring.done() or (answered and answered[-1] > moment), "an answer")

    with (
        tensorlease.connect(daemon.socket, reconnect_wait=DEADLINE) as other,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        inferring = threads.submit(infer, other.model("echo"))
        try:
            signal_hand_over(daemon)
            wait_for_answer_after(time.monotonic() + 1.5)
            assert client.session_status().in_flight == 1
            stream.cancel()
            assert daemon.wait() == 0
            daemon.start()
            wait_for_answer_after(time.monotonic())
        finally:
            stop.set()
    inferring.result()


@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "100ms"}])
def test_a_stream_that_outlasts_the_hand_over_is_stopped(client, daemon, triton):
    stream = client.stream("repeat", {"COUNT": [-1]})
    next(stream)
    signal_hand_over(daemon)
    with refused("SHUTTING_DOWN", "shutdown_timeout"):
        list(stream)
    assert daemon.wait() == 0
    wait_until(lambda: triton.journal("repeat")[-1]["event"] == "cancelled")


@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "5s"}])
def test_a_model_that_hangs_does_not_cost_the_others_their_requests(
    client, connect, daemon, triton, gate
):
    triton.load("matrix")
    other = connect(daemon)
    first = client.hold(gate, "slow", {"INPUT0": [1] * 4})
    signal_hand_over(daemon)
    triton.gate("matrix")
    client.submit("matrix", {"INPUT0": np.ones((1, 1), np.float32)})
    gate.open()
    first.result()

    # A stream is open at all times, and so also when the daemon gives up on the hung request.
    streams = collections.deque()
    finished = set()
    # The last ones are refused, or find the daemon gone.
    with contextlib.suppress(Refusal, ConnectionError):
        while True:
            fields = {"id": str(time.monotonic()), "parameters": {"delay_ms": 100}}
            streams.append(other.stream("repeat", {"COUNT": [1]}, **fields))
            if len(streams) == 2:
                finished |= {it.response.id for it in streams.popleft()}
    for stream in streams:
        with contextlib.suppress(Refusal, ConnectionError):
            finished |= {it.response.id for it in stream}
    ended = time.monotonic()
    assert daemon.wait() == 0
    assert finished
    # The daemon gives each a second, which only a stall can use up.
    for started in {it["id"] for it in triton.journal("repeat")} - finished:
        assert ended - float(started) > 1


def test_a_hand_over_waits_for_the_end_of_a_sequence_that_triton_has(client, daemon, triton):
    Track(client, "running_sum").step(1, start=True)
    with triton.gate("running_sum") as gate:
        client.close()
        gate.wait_for_arrival()
        signal_hand_over(daemon)
        with pytest.raises(subprocess.TimeoutExpired):
            daemon.process.wait(1)
    assert daemon.wait() == 0
    daemon.start()
    daemon.wait_until_empty()
    assert steps_seen(triton, "running_sum") == [(1, True, False), (0, False, True)]


def test_a_step_that_was_refused_at_a_hand_over_can_follow_the_one_that_ran(client, daemon, resume):
    Track(client).step(1, start=True, number=1)
    daemon.restart(signal.SIGUSR2)
    assert Track(resume(client)).step(2, number=2, previous_step=1) == 3


@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "100ms"}])
def test_a_request_that_outlasts_the_hand_over_is_fenced(client, daemon, resume, gate):
    lease = client.lease()
    client.hold(gate, "slow", **lease.io(1), number=1)
    daemon.restart(signal.SIGUSR2)

    client = resume(client)
    assert_unsettled(client, 1)
    gate.open()
    client.call("Settle", number=1)
    assert lease.holds_output(1)
    client.assert_works(lease)


class Worker:
    """Adds 1 to a running sum through a lease, so a step that is lost or run twice shows."""

    def __init__(self, socket_path):
        self.socket_path = socket_path
        self.client = Client(LaneWire(socket_path)).open_session()
        self.lease = self.client.lease()
        self.total = 0
        self.resumes = 0

    def run(self, stop):
        try:
            while not stop.is_set():
                self.step()
        finally:
            self.client.close()

    def step(self):
        inputs, outputs = [self.lease.put("INPUT0", [1], 128)], [self.lease.room("OUTPUT0", 192, 4)]
        step = {"sequence": {"handle": 1}, "sequence_start": self.total == 0}
        try:
            self.client.assert_works(self.lease)
            result = self.client.infer("running_sums", inputs, outputs, **step)
        except Refusal as refusal:
            assert (refusal.reason, refusal.error.outcome) == ("SHUTTING_DOWN", pb.OUTCOME_NOT_RUN)
        except ConnectionError:
            # The call was sent as the daemon left. Had it run, the next sum would be wrong.
            self.client.wire.close()
            self.client = wait_until(self.resume, "the next daemon")
            self.resumes += 1
        else:
            self.total += 1
            assert result["OUTPUT0"].item() == self.total

    def resume(self):
        with contextlib.suppress(ConnectionError, FileNotFoundError):
            return Client(LaneWire(self.socket_path)).resume(self.client)
        return None


@both_ports
def test_hand_overs_under_load_lose_no_step_and_repeat_none(daemon):
    workers = [Worker(daemon.socket) for _ in range(3)]
    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        runs = [threads.submit(worker.run, stop) for worker in workers]

        def wait_for_progress(resumes):
            for worker, run in zip(workers, runs, strict=True):
                wait_until(lambda w=worker, r=run: r.done() or w.resumes == resumes)
                goal = worker.total + 5
                wait_until(lambda w=worker, r=run, goal=goal: r.done() or w.total >= goal)

        try:
            for resumes in range(4):
                wait_for_progress(resumes)
                daemon.restart(signal.SIGUSR2)
            wait_for_progress(4)
        finally:
            stop.set()
    for run in runs:
        run.result()
    daemon.wait_until_empty()
