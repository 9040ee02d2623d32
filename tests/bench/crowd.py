"""Many Python clients at once, each a process that makes one request at a time."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bench.contenders import Contender
from bench.findings import Table
from bench.processes import Child, children, family_cpu_clock
from bench.turns import WARM_UP_SHARE, shuffled_rounds, summarise, turns_of
from bench.workloads import Workload


@dataclass
class Throughput:
    requests_per_second: float
    least_share: float
    """What the slowest client got, as a fraction of the mean."""
    p50_us: float
    p99_us: float
    spread: float
    cpu_us: float


class Crowd:
    def __init__(self, clients: list[Child]) -> None:
        self._clients = clients
        self._turns: list[list[float]] = []
        self._counts = np.zeros(len(clients))
        self._seconds = self._cpu_seconds = 0.0

    def run(self, seconds: float) -> list[list[float]]:
        # They stop at the same instant, so one that starts late does not end up alone.
        end = time.monotonic() + seconds
        for client in self._clients:
            client.begin(end)
        return [client.result() for client in self._clients]

    def take_turn(self, seconds: float) -> None:
        self.run(seconds * WARM_UP_SHARE)
        cpu_clock = family_cpu_clock()
        cpu_before, start = cpu_clock(), time.perf_counter()
        by_client = self.run(seconds)
        self._seconds += time.perf_counter() - start
        self._cpu_seconds += cpu_clock() - cpu_before
        self._counts += [len(times) for times in by_client]
        self._turns.append(np.concatenate(by_client).tolist())

    def throughput(self) -> Throughput:
        timing = summarise(self._turns, self._cpu_seconds)
        least_share = float(self._counts.min() / self._counts.mean())
        rate = timing.requests / self._seconds
        return Throughput(
            rate, least_share, timing.p50_us, timing.p99_us, timing.spread, timing.cpu_us
        )


@contextlib.contextmanager
def _client(name: str, contender: Contender, work: Workload) -> Iterator[object]:
    with turns_of(name, contender, work) as turn:
        yield lambda end: turn(end - time.monotonic())


def compare_crowds(
    contenders: Mapping[str, Contender], work: Workload, clients: int, rounds: int, seconds: float
) -> dict[str, Throughput]:
    with contextlib.ExitStack() as stack:
        crowds = {
            name: Crowd(stack.enter_context(children(clients, _client, name, contender, work)))
            for name, contender in contenders.items()
        }
        for crowd in crowds.values():
            crowd.run(0)  # Waits until all have set themselves up.
        for name in shuffled_rounds(crowds, rounds):
            crowds[name].take_turn(seconds)
    return {name: crowd.throughput() for name, crowd in crowds.items()}


def throughput_table(title: str, found: Mapping[str, Throughput]) -> Table:
    header = ["", "Requests a second", "Least share", "p50, us (spread)", "p99, us", "CPU, us"]
    rows = [
        [
            name,
            f"{row.requests_per_second:,.0f}",
            f"{row.least_share:.2f}",
            f"{row.p50_us:,.0f} ({row.spread:.0%})",
            *(f"{micros:,.0f}" for micros in (row.p99_us, row.cpu_us)),
        ]
        for name, row in found.items()
    ]
    return Table(title, header, rows)
