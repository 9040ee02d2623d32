"""More rows than a model takes at once: `split`, beside a loop that sends the batches at once.

A native model with `max_batch_size: 8` returns its input. The loop submits every batch before it
waits for the first, and joins the outputs.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

import tensorlease
from bench.contenders import Request
from bench.findings import Findings, Target, by_size, median_and_spread
from bench.rig import Rig, Settings
from bench.turns import compare
from bench.workloads import BYTE_VALUES, Tensor, Workload
from support.repository import identity_config

BATCH = 8
CASES = {
    "21 rows of 1 KiB": (21, 1 << 10),
    "21 rows of 147 KiB": (21, 3 * 224 * 224),
    "500 rows of 1 KiB": (500, 1 << 10),
}
Rows = NDArray[np.uint8]


def by_hand(model: tensorlease.Model, rows: Rows) -> Rows:
    starts = range(0, len(rows), BATCH)
    futures = [model.submit({"INPUT0": rows[start : start + BATCH]}) for start in starts]
    return np.concatenate([future.result()["OUTPUT0"] for future in futures])


def with_split(model: tensorlease.Model, rows: Rows) -> Rows:
    return model.infer({"INPUT0": rows}, split=True)["OUTPUT0"]


@contextlib.contextmanager
def contender(
    socket: str, infer: Callable[[tensorlease.Model, Rows], Rows], work: Workload
) -> Iterator[Request]:
    rows = np.empty(work.input.shape, np.uint8)
    with tensorlease.connect(socket) as client:
        model = client.model(work.model)

        def request(value: int) -> float:
            rows.fill(value)
            return infer(model, rows).item(-1)

        yield request


def run(rig: Rig, settings: Settings) -> Findings:
    ways = {"split=True": with_split, "a loop over model.submit": by_hand}
    field = {name: partial(contender, rig.daemon.socket, way) for name, way in ways.items()}
    timings = {}
    for label, shape in CASES.items():
        model = f"rows_of_{shape[1]}"
        rig.triton.add_model(model, identity_config("UINT8", shape[1:], max_batch_size=BATCH))
        tensors = Tensor("INPUT0", np.uint8, shape), Tensor("OUTPUT0", np.uint8, shape)
        work = Workload(model, *tensors, {value: value for value in BYTE_VALUES})
        timings[label] = compare(field, work, settings.rounds, settings.turn)
    ours, theirs = ways
    ratios = {label: row[ours].p50_us / row[theirs].p50_us for label, row in timings.items()}
    sentence = (
        f"With 21 or 500 rows and batches of {BATCH}, `split=True` takes "
        f"{min(ratios.values()):.2f} to {max(ratios.values()):.2f} times as long as a loop that "
        "sends the batches at once."
    )
    return Findings(
        timings,
        [by_size("Batches of 8: p50 in microseconds, and its spread", timings, median_and_spread)],
        [Target("split / a loop that sends the batches at once", "at most", 1, "x", ratios)],
        sentences=[sentence],
    )
