"""Counts what the daemon does for a request, from outside it.

Counts, unlike times, hardly move on a busy machine. What does move them is the daemon's periodic
work, of which a slow batch of requests sees more. So each figure is that of the cheapest batch.
"""

import collections
import contextlib
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np

from bench.by_hand import Port
from bench.contenders import kept_region, lease_infer
from bench.workloads import probe
from support import BUILD, Daemon, Triton
from tensorlease import Handle, attach
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.tensorlease_pb2_grpc import TensorLeaseServiceStub

WORK = probe(64)
BATCHES = 4
# Tracing is slow, so only a short batch fits between two rounds of the periodic work.
TRACED_BATCHES = 16

Request = Callable[[int], float]


class Route(NamedTuple):
    name: str
    client: Callable[[Daemon], AbstractContextManager[Request]]
    over_http: bool


@dataclass
class Cost:
    system_calls: float
    allocations: float
    hand_offs: float
    """How often a thread other than the loop's ran out of work, and so had to be woken."""
    by_call: dict[str, float]


def library(daemon: Daemon) -> AbstractContextManager[Request]:
    return lease_infer(daemon.socket, WORK)


def drop_in(daemon: Daemon) -> AbstractContextManager[Request]:
    return kept_region(Port("gRPC", daemon.target), WORK)


@contextlib.contextmanager
def generated_stubs(daemon: Daemon) -> Iterator[Request]:
    size = WORK.input.byte_size
    with grpc.insecure_channel(daemon.target) as channel:
        stub = TensorLeaseServiceStub(channel)
        events = stub.OpenSession(pb.OpenSessionRequest())
        session = next(events).opened.session
        [lease] = stub.Lease(pb.LeaseRequest(session=session, byte_size=2 * size)).leases
        data = attach(Handle(lease.path, 0, WORK.input.shape, np.dtype(WORK.input.dtype)))
        answer = attach(Handle(lease.path, size, WORK.output.shape, np.dtype(WORK.output.dtype)))
        first, second = (pb.Slice(lease_id=lease.id, offset=at, byte_size=size) for at in (0, size))
        message = pb.InferRequest(session=session, model=WORK.model)
        message.inputs.add(name=WORK.input.name, shape=WORK.input.shape, slice=first)
        message.outputs.add(name=WORK.output.name, slice=second)

        def request(value: int) -> float:
            data.fill(value)
            stub.Infer(message)
            return answer.item()

        yield request


LANE_TO_HTTP = Route("lane in, HTTP out", library, over_http=True)
LANE_TO_GRPC = Route("lane in, gRPC out", library, over_http=False)
GRPC_TO_HTTP = Route("gRPC in, HTTP out", generated_stubs, over_http=True)
DROP_IN_TO_HTTP = Route("Triton's gRPC API in, HTTP out", drop_in, over_http=True)
ROUTES = (LANE_TO_HTTP, LANE_TO_GRPC, GRPC_TO_HTTP, DROP_IN_TO_HTTP)


def count(triton: Triton, route: Route, requests: int) -> Cost:
    """Makes about that many requests for each of the three figures."""
    size, traced_size = (max(requests // it, 1) for it in (BATCHES, TRACED_BATCHES))
    with counted_daemon(triton, route) as (daemon, allocated), route.client(daemon) as request:

        def batch(length: int = size) -> None:
            for number in range(length):
                value = 1 + number % 255
                if (answer := request(value)) != WORK.answers[value]:
                    raise RuntimeError(f"{route.name} answered {value} with {answer}")

        batch()
        allocations = least_growth(allocated, batch)
        hand_offs = least_growth(lambda: sleeps_of_helpers(daemon.pid), batch)
        traces = [trace(daemon, lambda: batch(traced_size)) for _ in range(TRACED_BATCHES)]
    calls = min(traces, key=collections.Counter.total)
    by_call = {name: times / traced_size for name, times in calls.most_common()}
    return Cost(calls.total() / traced_size, allocations / size, hand_offs / size, by_call)


@contextlib.contextmanager
def counted_daemon(triton: Triton, route: Route) -> Iterator[tuple[Daemon, Callable[[], int]]]:
    # A poll makes as many system calls as the reply takes microseconds.
    daemon = Daemon(triton, http=route.over_http, config={"busy_poll": "0s"})
    counter = daemon.directory / "allocations"
    counter.write_bytes(bytes(8))
    daemon.env["LD_PRELOAD"] = str(BUILD / "tests/costs/libcount_allocations.so")
    daemon.env["ALLOCATION_COUNTER"] = str(counter)
    with daemon:
        yield daemon, lambda: int.from_bytes(counter.read_bytes(), sys.byteorder)


def least_growth(read: Callable[[], int], batch: Callable[[], None]) -> int:
    growths = []
    for _ in range(BATCHES):
        before = read()
        batch()
        growths.append(read() - before)
    return min(growths)


def sleeps_of_helpers(pid: int) -> int:
    total = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if task.name != str(pid):
                status = (task / "status").read_text()
                total += int(re.findall(r"\nvoluntary_ctxt_switches:\s*(\d+)", status)[0])
    return total


def trace(daemon: Daemon, batch: Callable[[], None]) -> collections.Counter[str]:
    """The system calls of all of the daemon's threads during one batch."""
    summary = daemon.directory / "system-calls"
    flags = ["--follow-forks", "--summary-only", "--summary-columns=name,calls"]
    command = ["strace", *flags, f"--output={summary}", f"--attach={daemon.pid}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            if " attached" not in (said := tracer.stderr.readline()):
                raise PermissionError(f"cannot trace the daemon: {said}")
            batch()
        finally:
            tracer.send_signal(signal.SIGINT)
            tracer.communicate()
    rows = re.findall(r"^(\w+) +(\d+)$", summary.read_text(), re.MULTILINE)
    return collections.Counter({name: int(times) for name, times in rows if name != "total"})
