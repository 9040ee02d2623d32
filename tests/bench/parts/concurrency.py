"""Throughput through the daemon as a share of Triton's own, on models that need many requests.

These models take a fixed time for however many requests they have, as a GPU nearly does. All
callers send at once, and a turn lasts until the last has its answer. The ways take turns.
"""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bench.findings import Findings, Table, Target
from bench.rig import Rig, Settings
from differential import configs
from differential.calls import Request, one_number, round_robin, steps
from differential.compare import loaded
from differential.configs import Model
from differential.native_api import NativeApi
from differential.traffic import Api
from differential.triton_api import TritonApi
from support import Daemon, Triton

DIRECT = "Triton alone"
# By the number of callers: the model's time for one request of each, in the benchmark's turns.
MODEL_TURNS = {16: 2.5, 512: 20}
ROUNDS_FOR_EACH_TURN = 4
STEPS = 4
LONGEST_WAIT_US = 500_000
"""For a batch to fill. Without a limit, a daemon that held requests back would hang the run."""


@dataclass
class Load:
    models: list[Model]
    requests: list[Request]
    stream: bool = False


def ensemble(callers: int, model_ms: int) -> Load:
    batcher = f"dynamic_batching {{ {configs.full_batches(callers, LONGEST_WAIT_US)} }}"
    step = Model(f"batcher_{callers}", "batches.py", batcher, callers)
    outer = configs.ensemble_over(step)
    fields = {"batched": True, "parameters": {"batch_ms": model_ms}}
    return Load([step, outer], [one_number(outer.name, it, **fields) for it in range(callers)])


def self_batching(callers: int, model_ms: int) -> Load:
    model, parameters = Model(f"threads_{callers}", "own_threads.py"), {"delay_ms": model_ms}
    return Load(
        [model], [one_number(model.name, it, parameters=parameters) for it in range(callers)]
    )


def pipelined_sequences(callers: int, model_ms: int) -> Load:
    batches = configs.full_batches(callers, LONGEST_WAIT_US)
    strategy = f"oldest {{ max_candidate_sequences: {callers} {batches} }}"
    model = Model(f"steps_{callers}", "batches.py", configs.sequence_batching(strategy), callers)
    fields = {"batched": True, "parameters": {"batch_ms": model_ms}}
    sequences = [
        steps(model.name, it, range(it, it + STEPS), **fields) for it in range(1, callers + 1)
    ]
    return Load([model], round_robin(sequences), stream=True)


LOADS: dict[str, Callable[[int, int], Load]] = {
    "an ensemble": ensemble,
    "a self-batching model": self_batching,
    "pipelined sequences": pipelined_sequences,
}


def run(rig: Rig, settings: Settings) -> Findings:
    found, rows = {}, []
    rounds = max(1, settings.rounds // ROUNDS_FOR_EACH_TURN)
    # The rig's daemons expect few sequences, since those never take the HTTP route.
    with Daemon(rig.triton, http=True) as daemon, contextlib.ExitStack() as stack:
        ways = {
            DIRECT: TritonApi(rig.triton.grpc_address),
            "Triton's API": TritonApi(daemon.target),
            "native API": NativeApi(daemon.socket),
        }
        for api in ways.values():
            stack.callback(api.close)
        for name, make_load in LOADS.items():
            for callers, turns in MODEL_TURNS.items():
                case, model_ms = f"{name}, {callers} callers", round(1000 * turns * settings.turn)
                rates = found[case] = measure(
                    rig.triton, ways, make_load(callers, model_ms), rounds
                )
                shares = [f"{rate:,.0f} ({rate / rates[DIRECT]:.2f}x)" for rate in rates.values()]
                rows.append([case, model_ms, *shares])
    targets = [
        Target(
            f"Many callers, {way}: requests / Triton alone",
            *("at least", 0.95, "x"),
            {case: rates[way] / rates[DIRECT] for case, rates in found.items()},
        )
        for way in ways
        if way != DIRECT
    ]
    title = "Requests a second to models that work on many at once"
    table = Table(title, ["", "Model's time, ms", *ways], rows)
    return Findings(found, [table], targets, sentences=[summarise(found)])


def summarise(found: Mapping[str, Mapping[str, float]]) -> str:
    shares = [
        rate / rates[DIRECT]
        for rates in found.values()
        for way, rate in rates.items()
        if way != DIRECT
    ]
    return (
        f"With {' or '.join(map(str, MODEL_TURNS))} callers, an ensemble, a model that batches for "
        f"itself and pipelined sequences serve {min(shares):.2f} to {max(shares):.2f} times as "
        "many requests as without the daemon."
    )


def measure(triton: Triton, ways: Mapping[str, Api], load: Load, rounds: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    with loaded(triton, load.models):
        for _ in range(rounds):
            for way in random.sample(list(ways), len(ways)):
                seconds[way].append(take_turn(ways[way], load))
    # The median leaves out the first turn's connections.
    return {way: len(load.requests) / statistics.median(times) for way, times in seconds.items()}


def take_turn(api: Api, load: Load) -> float:
    start = time.perf_counter()
    calls = api.send(load.requests, stream=load.stream)
    for call in calls:
        call.result()
    elapsed = time.perf_counter() - start
    for call in calls:
        if call.numbers() != [call.request.inputs["INPUT0"].item()]:
            raise RuntimeError(f"{call.request} was answered with {call.answers}")
    return elapsed
