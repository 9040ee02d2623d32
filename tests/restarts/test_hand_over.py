"""SIGUSR2: the daemon finishes what it has begun, and leaves the rest to its successor."""

import concurrent.futures
import contextlib
import signal
import threading

import pytest

from api.client import Client, refused
from api.lane_wire import LaneWire
from api.routes import both_framings, both_ports
from api.tensors import assert_same
from api.unsettled import assert_unsettled
from api.wire import Refusal
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["slow", "running_sums"]


@both_framings
def test_a_hand_over_lets_requests_finish_and_takes_no_new_work(client, daemon, resume, gate):
    lease = client.lease()
    call = client.hold(gate, "slow", **lease.io(1))
    registrations = daemon.registrations()
    daemon.send_signal(signal.SIGUSR2)
    with refused("SHUTTING_DOWN") as error:
        wait_until(lambda: not client.infer("echo", {"INPUT0": [1]}))
    assert (error.outcome, error.settled, error.retryable) == (pb.OUTCOME_NOT_RUN, True, True)
    with refused("SHUTTING_DOWN"):
        client.lease()
    with refused("SHUTTING_DOWN"):
        next(client.start("OpenSession"))

    gate.open()
    assert_same(client.finish(call)["OUTPUT0"], [1] * 4)
    assert daemon.wait() == 0
    assert (daemon.files(), daemon.registrations()) == ([lease.path], registrations)
    daemon.start()
    resume(client).assert_works(lease)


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
