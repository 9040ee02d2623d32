"""A program that sends its tensors inline, as it is and under the accelerator."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping

import tensorlease.accel
from bench.by_hand import Port
from bench.contenders import inline
from bench.findings import Findings, Target, by_size, median_and_spread
from bench.processes import Child, Service
from bench.rig import Rig, Settings, progress
from bench.turns import Timing, Turn, interleave, turns_of
from bench.workloads import SIZES, Workload, flood, probe
from support import BUILD

FLOOD, OPEN_FLOOD = "19 MB out", "19 MB out, open size"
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
    return Findings(timings, [by_size(title, timings, median_and_spread)], targets)


def name_of(port: Port, *, is_accelerated: bool) -> str:
    return f"{port.protocol}, {'accelerated' if is_accelerated else 'as it is'}"


def gains(rig: Rig, timings: Mapping[str, Timing]) -> dict[str, float]:
    return {
        port.protocol: timings[name_of(port, is_accelerated=False)].p50_us
        / timings[name_of(port, is_accelerated=True)].p50_us
        for port in rig.ports
    }


@contextlib.contextmanager
def programs(rig: Rig, service: Service, *arguments: object) -> Iterator[dict[str, Child]]:
    """A process for each of Triton's ports, as it is and accelerated."""
    with contextlib.ExitStack() as stack:
        yield {
            name_of(port, is_accelerated=bool(socket)): stack.enter_context(
                contextlib.closing(Child(perhaps_accelerated, socket, service, port, *arguments))
            )
            for port in rig.ports
            for socket in ("", rig.daemon.socket)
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
