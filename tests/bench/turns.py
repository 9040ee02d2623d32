"""Times contenders in short turns, in shuffled order, so that noise falls on all alike."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from bench.contenders import Contender
from bench.processes import family_cpu_clock
from bench.workloads import Workload

T = TypeVar("T")

WARM_UP_SHARE = 0.2

Turn = Callable[[float], list[float]]
"""Makes requests for some seconds, at least one, and returns the microseconds that each took."""


@dataclass
class Timing:
    requests: int
    p50_us: float
    p99_us: float
    spread: float
    """The interquartile range of the rounds' medians, as a fraction of p50."""
    cpu_us: float
    """For each request, in all processes together: the client, the daemon and Triton."""


def repeating(timed: Callable[[], float]) -> Turn:
    """A turn of something that returns the seconds that it took."""

    def turn(seconds: float) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            times.append(timed() * 1e6)
        return times

    return turn


@contextlib.contextmanager
def turns_of(name: str, contender: Contender, work: Workload) -> Iterator[Turn]:
    # No request has the value, or the answer, of the one before.
    cases = itertools.cycle(work.answers.items())
    with contender(work) as request:

        def timed() -> float:
            value, expected = next(cases)
            start = time.perf_counter()
            answer = request(value)
            elapsed = time.perf_counter() - start
            if not math.isclose(answer, expected, abs_tol=1e-4):
                raise RuntimeError(f"{name} answered {answer} for {work.input}, not {expected}")
            return elapsed

        yield repeating(timed)


@contextlib.contextmanager
def line_up(contenders: Mapping[str, Contender], work: Workload) -> Iterator[dict[str, Turn]]:
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(turns_of(name, contender, work))
            for name, contender in contenders.items()
        }


def shuffled_rounds(names: Collection[T], rounds: int) -> Iterator[T]:
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(list(names), len(names))


def interleave(turns: Mapping[str, Turn], rounds: int, seconds: float) -> dict[str, Timing]:
    for turn in turns.values():
        turn(0)  # A program sets itself up in its first turn, and may start a process.
    cpu_clock = family_cpu_clock()
    times: dict[str, list[list[float]]] = {name: [] for name in turns}
    cpu_seconds = dict.fromkeys(turns, 0.0)
    for name in shuffled_rounds(turns, rounds):
        turns[name](seconds * WARM_UP_SHARE)
        before = cpu_clock()
        times[name].append(turns[name](seconds))
        cpu_seconds[name] += cpu_clock() - before
    return {name: summarise(times[name], cpu_seconds[name]) for name in turns}


def compare(
    contenders: Mapping[str, Contender], work: Workload, rounds: int, seconds: float
) -> dict[str, Timing]:
    with line_up(contenders, work) as turns:
        return interleave(turns, rounds, seconds)


def summarise(turns: list[list[float]], cpu_seconds: float) -> Timing:
    times = np.concatenate(turns)
    p50, p99 = np.percentile(times, [50, 99]).tolist()
    low, high = np.percentile([np.median(turn) for turn in turns], [25, 75]).tolist()
    return Timing(len(times), p50, p99, (high - low) / p50, cpu_seconds * 1e6 / len(times))


def fastest(timings: Mapping[str, Timing], names: tuple[str, ...]) -> float:
    return min(timings[name].p50_us for name in names)
