"""A program that sends its tensors inline, as it is and under the accelerator."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping

import tensorlease.accel
from bench.by_hand import Port
from bench.contenders import inline
from bench.findings import Comparison, Findings, Target, by_size, median_and_spread
from bench.processes import Child, Service
from bench.rig import Rig, Settings, progress
from bench.summary import COLUMNS, LARGE_OUTPUT
from bench.turns import Timing, Turn, interleave, turns_of
from bench.workloads import SIZES, Workload, flood, probe
from support import BUILD, Daemon

FLOOD, OPEN_FLOOD = LARGE_OUTPUT, "19 MB out, open size"
LEAST_GAINS = {"64 B": 1, "588 KiB": 5, "6 MB": 15, "19 MB": 30, FLOOD: 10, OPEN_FLOOD: 10}


def run(rig: Rig, settings: Settings) -> Findings:
    works = {label: probe(SIZES[label]) for label in LEAST_GAINS if label in SIZES}
    works |= {FLOOD: flood(), OPEN_FLOOD: load_open_flood(rig)}
    rig.load_native("flood")
    timings = {}
    with programs(rig, serve_inline) as children:
        for label, work in works.items():
            progress(f"the accelerator at {label}")
            turns = {name: functools.partial(child.call, work) for name, child in children.items()}
            timings[label] = interleave(turns, settings.rounds, settings.turn)
    title = "An inline tritonclient program: p50 in microseconds, and its spread"
    targets = [
        Target(
            f"The accelerator's gain, {label}", "at least", least, "x", gains(rig, timings[label])
        )
        for label, least in LEAST_GAINS.items()
    ]
    comparisons = [
        Comparison(
            "Inline, accelerated", f"inline {port.protocol}", label, *medians(port, timings[label])
        )
        for port in rig.ports
        for label in COLUMNS
    ]
    over_http, over_grpc = gains(rig, timings[OPEN_FLOOD]).values()
    sentence = (
        "If the model leaves the size of those 19 MB open, the daemon must copy them. The "
        f"accelerator is then {over_http:.1f} times as fast as inline HTTP, and {over_grpc:.1f} "
        "times as fast as inline gRPC."
    )
    table = by_size(title, timings, median_and_spread)
    return Findings(timings, [table], targets, comparisons, [sentence])


def name_of(port: Port, *, is_accelerated: bool) -> str:
    return f"{port.protocol}, {'accelerated' if is_accelerated else 'as it is'}"


def medians(port: Port, timings: Mapping[str, Timing]) -> tuple[float, float]:
    """With the accelerator, and without."""
    ours, theirs = (timings[name_of(port, is_accelerated=each)] for each in (True, False))
    return ours.p50_us, theirs.p50_us


def gains(rig: Rig, timings: Mapping[str, Timing]) -> dict[str, float]:
    pairs = {port.protocol: medians(port, timings) for port in rig.ports}
    return {protocol: theirs / ours for protocol, (ours, theirs) in pairs.items()}


@contextlib.contextmanager
def programs(rig: Rig, service: Service, *arguments: object) -> Iterator[dict[str, Child]]:
    """A process for each of Triton's ports, as it is and accelerated."""
    # The rig's own daemon fails a part whose requests go over gRPC, as an ensemble's must.
    with Daemon(rig.triton, http=True) as daemon, contextlib.ExitStack() as stack:
        yield {
            name_of(port, is_accelerated=bool(socket)): stack.enter_context(
                contextlib.closing(Child(perhaps_accelerated, socket, service, port, *arguments))
            )
            for port in rig.ports
            for socket in ("", daemon.socket)
        }


def perhaps_accelerated(socket: str, service: Service, *arguments: object) -> object:
    if socket:
        os.environ["TENSORLEASE_SOCKET"] = socket
        tensorlease.accel.install()
    return service(*arguments)


@contextlib.contextmanager
def serve_inline(port: Port) -> Iterator[object]:
    current: tuple[Workload, Turn] | None = None
    with contextlib.ExitStack() as stack:

        def take_turn(work: Workload, seconds: float) -> list[float]:
            nonlocal current
            if current is None or current[0] != work:
                stack.close()
                contender = functools.partial(inline, port)
                current = work, stack.enter_context(turns_of(port.protocol, contender, work))
            return current[1](seconds)

        yield take_turn


def load_open_flood(rig: Rig) -> Workload:
    """The same model, with a configuration that leaves the output's size open."""
    work, folder, name = flood(), BUILD / "tests/bench/flood", "open_flood"
    rig.triton.repository.copy(folder, name)
    config = (folder / "config.pbtxt").read_text()
    rig.triton.add_model(name, config.replace(str(work.output.byte_size), "-1"))
    return Workload(name, work.input, work.output, work.answers)
