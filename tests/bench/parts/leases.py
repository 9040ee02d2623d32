"""Getting memory: a cold lease against a region made by hand, and a lease from the pool."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import tensorlease
from bench.by_hand import ByHand, Port
from bench.findings import Findings, Table, Target, by_size, median_and_spread
from bench.rig import Rig, Settings
from bench.turns import Timing, Turn, fastest, interleave, repeating
from bench.workloads import SIZES, Workload, probe
from support import DEADLINE, Daemon
from tensorlease._lane import Lane

COLD, POOLED = "tensorlease, cold", "tensorlease, from the pool"
BY_HAND = ("tritonclient by hand, HTTP", "tritonclient by hand, gRPC")
COUNTED_LEASES = 1000

Memory = Callable[[], AbstractContextManager[Any]]
"""Yields an array that Triton can read, and gives it up afterwards."""


def run(rig: Rig, settings: Settings) -> Findings:
    timings = {label: measure(rig, probe(size), settings) for label, size in SIZES.items()}
    calls = count_calls(rig.daemon)
    ratios = {size: row[COLD].p50_us / fastest(row, BY_HAND) for size, row in timings.items()}
    title = "Memory with its first write: p50 in microseconds, and its spread"
    counted = f"Calls to the daemon for {COUNTED_LEASES:,} leases and their release"
    return Findings(
        {"timings": timings, "calls": calls},
        [
            by_size(title, timings, median_and_spread),
            Table(counted, ["", "Calls"], [*calls.items()]),
        ],
        [
            Target(
                "A lease from the pool: calls to the daemon", "at most", 0, "", {"": calls[POOLED]}
            ),
            Target("A cold lease with its first write / by hand", "at most", 1.1, "x", ratios),
        ],
    )


def measure(rig: Rig, work: Workload, settings: Settings) -> dict[str, Timing]:
    with contextlib.ExitStack() as stack:
        cold = stack.enter_context(tensorlease.connect(rig.daemon.socket))
        warm = stack.enter_context(tensorlease.connect(rig.daemon.socket))
        turns = {
            COLD: first_write(functools.partial(leased_cold, cold, work)),
            POOLED: first_write(functools.partial(leased, warm, work)),
        }
        for name, port in zip(BY_HAND, rig.ports, strict=True):
            turns[name] = first_write(stack.enter_context(made_by_hand(port, work)))
        return interleave(turns, settings.rounds, settings.turn / 2)


def first_write(memory: Memory) -> Turn:
    """Giving the memory up is not timed, and is over before the next begins."""

    def timed() -> float:
        start = time.perf_counter()
        with memory() as array:
            array.fill(1)
            elapsed = time.perf_counter() - start
            del array
        return elapsed

    return repeating(timed)


@contextlib.contextmanager
def leased(client: tensorlease.Client, work: Workload) -> Iterator[Any]:
    with client.lease(work.input.byte_size) as lease:
        yield lease.array()


@contextlib.contextmanager
def leased_cold(client: tensorlease.Client, work: Workload) -> Iterator[Any]:
    with client.lease(work.input.byte_size) as lease:
        yield lease.array()
    client.trim()
    # The file goes last. There is no pause: after one, the processor would be asleep.
    deadline = time.monotonic() + DEADLINE
    while os.path.exists(lease.path):
        if time.monotonic() > deadline:
            raise RuntimeError(f"a released lease is still there: {client.leases()}")


@contextlib.contextmanager
def made_by_hand(port: Port, work: Workload) -> Iterator[Memory]:
    with port.connect() as client:
        by_hand = ByHand(port, client, work)

        @contextlib.contextmanager
        def memory() -> Iterator[Any]:
            with by_hand.region() as (shared, _):
                yield shared

        yield memory


def count_calls(daemon: Daemon) -> dict[str, int]:
    return {
        COLD: calls_for_leases(daemon, pool_bytes=0),
        POOLED: calls_for_leases(daemon, pool_bytes=1 << 20),
    }


def calls_for_leases(daemon: Daemon, pool_bytes: int) -> int:
    """Every call of the client goes through one of two methods of its lane."""
    with tensorlease.connect(daemon.socket, pool_bytes=pool_bytes) as client:
        client.lease(64).release()
        with (
            mock.patch.object(Lane, "exchange", autospec=True, side_effect=Lane.exchange) as waited,
            mock.patch.object(Lane, "start", autospec=True, side_effect=Lane.start) as started,
        ):
            for _ in range(COUNTED_LEASES):
                client.lease(64).release()
        return int(waited.call_count + started.call_count)
