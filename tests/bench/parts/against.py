"""Round trips of this checkout beside those of another, each with its own daemon and clients."""

import contextlib
import sys
from pathlib import Path

import numpy as np

from bench.findings import Findings, Target, by_size
from bench.other_languages import Program, start_program
from bench.rig import Rig, Settings, progress
from bench.turns import WARM_UP_SHARE, shuffled_rounds
from bench.workloads import SIZES
from support import BUILD, ROOT, Daemon

# The language, the program's word, and whether the daemon uses HTTP.
CONTENDERS = {
    "io.infer, HTTP": ("python", "lease", True),
    "io.infer, gRPC": ("python", "lease", False),
    "model.infer": ("python", "arrays", True),
    "tritonclient on the socket": ("python", "tritonclient", True),
    "tritonclient on a stream": ("python", "stream", True),
    "C++ library": ("cpp", "lease", True),
    "C++ generated stubs": ("cpp", "stubs", True),
}


def run(rig: Rig, settings: Settings) -> Findings:
    assert settings.against
    ratios = {}
    with contextlib.ExitStack() as stack:
        ours = start_all(rig, ROOT, BUILD, stack)
        theirs = start_all(rig, settings.against, settings.against / "build", stack)
        for label, size in SIZES.items():
            progress(f"both checkouts at {label}")
            ratios[label] = {
                name: compare(ours[name], theirs[name], size, settings) for name in CONTENDERS
            }
    reached = {f"{name}, {size}": row[name] for size, row in ratios.items() for name in row}
    return Findings(
        ratios,
        [by_size("Round trip: p50 over the other checkout's", ratios, "{:.2f}".format)],
        [Target("A round trip / the other checkout's", "at most", 1.05, "x", reached)],
    )


def start_all(rig: Rig, root: Path, build: Path, stack: contextlib.ExitStack) -> dict[str, Program]:
    daemons = {http: Daemon(rig.triton, http=http) for http in (True, False)}
    for daemon in daemons.values():
        daemon.binary = build / "bin/tensorlease"
        stack.enter_context(daemon)
    path = f"PYTHONPATH={root}/client-stubs/python/src:{ROOT}/tests"
    commands = {
        "python": ["env", path, sys.executable, "-m", "bench.python_program"],
        "cpp": [str(build / "bench/cpp")],
    }
    return {
        name: stack.enter_context(start_program([*commands[language], word], daemons[http], rig))
        for name, (language, word, http) in CONTENDERS.items()
    }


def compare(ours: Program, theirs: Program, size: int, settings: Settings) -> float:
    """The median over pairs of turns, since the host's speed drifts by more than the difference."""
    medians: dict[Program, list[float]] = {ours: [], theirs: []}
    for program in shuffled_rounds(medians, settings.rounds):
        program.take_turn(size, settings.turn * WARM_UP_SHARE)
        medians[program].append(float(np.median(program.take_turn(size, settings.turn))))
    return float(np.median(np.divide(medians[ours], medians[theirs])))
