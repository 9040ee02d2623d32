"""Times requests before, during and after a burst of twice what a model can serve.

A Python model with two instances takes 20 ms for a request. Its rate is measured first. Requests
then go out on a fixed schedule: at half that rate, at twice that rate, and at half again, each with
`queue_timeout=0.1`. A latency counts from the time at which its request was due. A request that is
shed never reaches Triton, and is not in the latencies.
"""

import time
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

import tensorlease
from bench.findings import Findings, Table
from bench.rig import Rig, Settings
from support import DEADLINE, Daemon

MODEL = "slow"
DELAY_MS = 20
QUEUE_TIMEOUT = 0.1
# Name, load as a multiple of the model's rate, and length as a multiple of the burst's.
PHASES = [
    ("before", 0.5, 1.0),
    ("burst", 2.0, 1.0),
    ("just after", 0.5, 0.1),
    ("after", 0.5, 1.0),
]


@dataclass
class Phase:
    seconds: float
    sent: int
    shed: int
    p50_ms: float | None
    """Of the requests that were answered, if any were."""
    p99_ms: float | None


@dataclass
class Overload:
    model_rate: float
    """Requests a second."""
    phases: dict[str, Phase]


def run(rig: Rig, settings: Settings) -> Findings:
    rig.triton.load(MODEL)
    found = measure(rig.daemon, settings.burst)
    rows = [
        [name, f"{row.seconds:g}", row.sent, row.shed, tenths(row.p50_ms), tenths(row.p99_ms)]
        for name, row in found.phases.items()
    ]
    title = f"A burst on a model that serves {found.model_rate:.0f} requests a second"
    return Findings(
        found, [Table(title, ["", "Seconds", "Sent", "Shed", "p50, ms", "p99, ms"], rows)]
    )


def tenths(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def measure(daemon: Daemon, burst_seconds: float) -> Overload:
    with tensorlease.connect(daemon.socket) as client:
        model = client.model(MODEL)
        rate = measure_rate(model, burst_seconds / 3)
        sent: dict[str, list[Future[float | None]]] = {}
        due = time.perf_counter()
        for name, load, share in PHASES:
            sent[name] = []
            for number in range(max(1, round(load * rate * share * burst_seconds))):
                time.sleep(max(0, due - time.perf_counter()))
                sent[name].append(send(model, number, due, QUEUE_TIMEOUT))
                due += 1 / (load * rate)
        phases = {name: summarise(sent[name], share * burst_seconds) for name, _, share in PHASES}
    return Overload(rate, phases)


def measure_rate(model: tensorlease.Model, seconds: float) -> float:
    count = 2 * max(1, round(seconds * 1000 / DELAY_MS))
    start = time.perf_counter()
    for latency in [send(model, number, start, None) for number in range(count)]:
        latency.result(DEADLINE)
    return count / (time.perf_counter() - start)


def send(
    model: tensorlease.Model, number: int, due: float, queue_timeout: float | None
) -> Future[float | None]:
    """The future has the latency in milliseconds, or None if the request was shed."""
    latency: Future[float | None] = Future()

    def on_done(reply: Future[tensorlease.Result]) -> None:
        elapsed_ms = (time.perf_counter() - due) * 1000
        error = reply.exception()
        if isinstance(error, tensorlease.Error) and error.reason == "OVERLOADED":
            latency.set_result(None)
        elif error:
            latency.set_exception(error)
        elif (answer := reply.result()["OUTPUT0"].tolist()) != [number] * 4:
            latency.set_exception(RuntimeError(f"request {number} was answered with {answer}"))
        else:
            latency.set_result(elapsed_ms)

    model.submit(
        {"INPUT0": np.full(4, number, np.int32)},
        parameters={"delay_ms": DELAY_MS},
        queue_timeout=queue_timeout,
    ).add_done_callback(on_done)
    return latency


def summarise(sent: list[Future[float | None]], seconds: float) -> Phase:
    answered = [ms for latency in sent if (ms := latency.result(DEADLINE)) is not None]
    p50, p99 = np.percentile(answered, [50, 99]).tolist() if answered else (None, None)
    return Phase(seconds, len(sent), len(sent) - len(answered), p50, p99)
