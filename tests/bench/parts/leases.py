"""Getting memory: a cold lease against a region made by hand, and a lease from the pool.

The clock runs from asking for memory until all of it has been written once. By hand, that is
creating, mapping and registering a region. The daemon registers a lease while its client writes,
and may not have finished by then, so a second table runs the clock until the model's first answer.
The count of calls is for `client.lease`. `model.lease` also asks whether the model has changed, at
most once a second.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import tensorlease
from bench.by_hand import ByHand, Port
from bench.findings import Comparison, Findings, Table, Target, by_size, median_and_spread
from bench.rig import Rig, Settings
from bench.turns import Timing, Turn, fastest, interleave, repeating
from bench.workloads import SIZES, Workload, probe
from support import DEADLINE, Daemon
from tensorlease._connection import Connection

COLD, POOLED = "tensorlease, cold", "tensorlease, from the pool"
BY_HAND = ("tritonclient by hand, HTTP", "tritonclient by hand, gRPC")
WRITE, ANSWER = "first write", "first answer"
COUNTED_LEASES = 1000

Prepared = tuple[Any, Callable[[], float]]
"""An array, and a function that runs the model on it."""
Memory = Callable[[], AbstractContextManager[Prepared]]


def run(rig: Rig, settings: Settings) -> Findings:
    timings = {
        end: {label: measure(rig, probe(size), end, settings) for label, size in SIZES.items()}
        for end in (WRITE, ANSWER)
    }
    calls = count_calls(rig.daemon)
    title = "Memory with its {}: p50 in microseconds, and its spread"
    tables = [by_size(title.format(end), rows, median_and_spread) for end, rows in timings.items()]
    counted = f"Calls to the daemon for {COUNTED_LEASES:,} leases and their release"
    ratios = {
        size: row[COLD].p50_us / fastest(row, BY_HAND) for size, row in timings[WRITE].items()
    }
    targets = [
        Target("A lease from the pool: calls to the daemon", "at most", 0, "", {"": calls[POOLED]}),
        Target("A cold lease with its first write / by hand", "at most", 1.1, "x", ratios),
    ]
    return Findings(
        {"timings": timings, "calls": calls},
        [*tables, Table(counted, ["", "Calls"], [*calls.items()])],
        targets,
        [
            Comparison("A new lease", "a new region", size, row[COLD].p50_us, fastest(row, BY_HAND))
            for size, row in timings[WRITE].items()
        ],
    )


def measure(rig: Rig, work: Workload, end: str, settings: Settings) -> dict[str, Timing]:
    with contextlib.ExitStack() as stack:
        memories = {
            COLD: stack.enter_context(leased(rig.daemon, work, pooled=False)),
            POOLED: stack.enter_context(leased(rig.daemon, work, pooled=True)),
        }
        for name, port in zip(BY_HAND, rig.ports, strict=True):
            memories[name] = stack.enter_context(made_by_hand(port, work))
        turns = {name: timed_until(end, memory, work) for name, memory in memories.items()}
        return interleave(turns, settings.rounds, settings.turn / 2)


def timed_until(end: str, memory: Memory, work: Workload) -> Turn:
    """Giving the memory up is not timed, and is over before the next begins."""
    cases = itertools.cycle(work.answers.items())

    def timed() -> float:
        value, expected = next(cases)
        start = time.perf_counter()
        with memory() as (array, infer):
            array.fill(value)
            written = time.perf_counter()
            answer = infer()
            answered = time.perf_counter()
            del array, infer
        if answer != expected:
            raise RuntimeError(f"new memory was answered with {answer}, not {expected}")
        return (written if end == WRITE else answered) - start

    return repeating(timed)


@contextlib.contextmanager
def leased(daemon: Daemon, work: Workload, *, pooled: bool) -> Iterator[Memory]:
    given, wanted = work.input.name, work.output.name
    with tensorlease.connect(daemon.socket) as client:
        model = client.model(work.model)

        @contextlib.contextmanager
        def memory() -> Iterator[Prepared]:
            with client.lease(work.input.byte_size) as lease:
                yield lease.array(), lambda: model.infer({given: lease.array()})[wanted].item()
            if not pooled:
                client.trim()
                await_removal(lease.path)

        yield memory


def await_removal(path: str) -> None:
    """The file goes last. There is no pause: after one, the processor would be asleep."""
    deadline = time.monotonic() + DEADLINE
    while os.path.exists(path):
        if time.monotonic() > deadline:
            raise RuntimeError(f"{path} outlives its lease")
        os.sched_yield()


@contextlib.contextmanager
def made_by_hand(port: Port, work: Workload) -> Iterator[Memory]:
    with port.connect() as client:
        by_hand = ByHand(port, client, work)

        @contextlib.contextmanager
        def memory() -> Iterator[Prepared]:
            with by_hand.region() as (shared, answer):

                def infer() -> float:
                    by_hand.infer()
                    return answer.item()

                yield shared, infer

        yield memory


def count_calls(daemon: Daemon) -> dict[str, int]:
    return {
        COLD: calls_for_leases(daemon, pool_bytes=0),
        POOLED: calls_for_leases(daemon, pool_bytes=1 << 20),
    }


def counting(method: str) -> AbstractContextManager[Any]:
    real = getattr(Connection, method)
    return mock.patch.object(Connection, method, autospec=True, side_effect=real)


def calls_for_leases(daemon: Daemon, pool_bytes: int) -> int:
    """Every call of the client goes through one of two methods of its connection."""
    with tensorlease.connect(daemon.socket, pool_bytes=pool_bytes) as client:
        client.lease(64).release()
        with counting("exchange") as waited, counting("start") as started:
            for _ in range(COUNTED_LEASES):
                client.lease(64).release()
        return int(waited.call_count + started.call_count)
