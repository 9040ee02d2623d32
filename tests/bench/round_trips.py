"""Times one request at a time. Contenders take short turns, so that noise falls on all alike."""

import contextlib
import itertools
import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bench.contenders import REFERENCE, Contender, Request, expected_answer

SIZES = {
    "64 B": 64,
    "64 KiB": 64 << 10,
    "588 KiB": 3 * 224 * 224 * 4,  # One FP32 image for a classifier.
    "6 MB": 1080 * 1920 * 3,  # One frame of 1080p.
    "19 MB": 32 * 3 * 224 * 224 * 4,  # A batch of 32 such images.
}
WARM_UP_SHARE = 0.2


@dataclass
class RoundTrip:
    requests: int
    p50_us: float
    p99_us: float
    spread: float
    """The interquartile range of the rounds' medians, as a fraction of p50."""
    ratio: float
    """p50 over that of the reference."""


def measure(
    contenders: Mapping[str, Contender], size: int, rounds: int, turn_seconds: float
) -> dict[str, RoundTrip]:
    turns: dict[str, list[list[float]]] = {name: [] for name in contenders}
    # Each counts for itself, so that no request has the value, or the answer, of the one before.
    values = {name: itertools.cycle(range(1, 256)) for name in contenders}
    order = random.Random(size)
    with contextlib.ExitStack() as stack:
        requests = {name: stack.enter_context(make(size)) for name, make in contenders.items()}
        for _ in range(rounds):
            for name in order.sample(list(requests), len(requests)):
                take_turn(name, requests[name], size, values[name], turn_seconds * WARM_UP_SHARE)
                turns[name].append(
                    take_turn(name, requests[name], size, values[name], turn_seconds)
                )

    reference_us = float(np.median(np.concatenate(turns[REFERENCE])))
    return {name: summarise(turns[name], reference_us) for name in contenders}


def take_turn(
    name: str, request: Request, size: int, values: Iterator[int], seconds: float
) -> list[float]:
    """Makes at least one request, and returns the microseconds that each took."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        value = next(values)
        start = time.perf_counter()
        answer = request(value)
        times.append((time.perf_counter() - start) * 1e6)
        if answer != (expected := expected_answer(size, value)):
            raise RuntimeError(f"{name} answered {answer} for {size} bytes, not {expected}")
    return times


def summarise(turns: list[list[float]], reference_us: float) -> RoundTrip:
    times = np.concatenate(turns)
    p50, p99 = np.percentile(times, [50, 99]).tolist()
    low, high = np.percentile([np.median(turn) for turn in turns], [25, 75]).tolist()
    return RoundTrip(len(times), p50, p99, spread=(high - low) / p50, ratio=p50 / reference_us)
