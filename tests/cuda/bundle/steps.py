"""Runs tensorlease's GPU checks on this host, each in a process of its own, into one report."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple, TextIO

from support import ROOT

# Unpacking, and a last step that must be stopped, fit in the rest of eight minutes.
SECONDS = 440
SECONDS_TO_STOP = 8


class Step(NamedTuple):
    name: str
    seconds: float
    """How long it may take."""
    arguments: list[str]
    """For Python."""
    is_probe: bool = False
    """A probe only finds facts, so however it ends, the run may pass."""


def all_steps(choice: str) -> list[Step]:
    """Those that say most come first, in case time runs out."""

    def probe(name: str, seconds: float) -> Step:
        return Step(name, seconds, ["-m", "cuda.bundle.probes", name], is_probe=True)

    pytest = ["-m", "pytest", "-p", "xdist.plugin", "-p", "pytest_timeout", "-v", "--tb=short"]
    pytest += ["--color=no", "-k", choice]
    # These count the GPU's free memory, so nothing runs beside them.
    cleanup, chaos = "tests/cuda/test_cleanup.py", "tests/cuda/test_chaos.py"
    others = [cleanup, chaos, "tests/cuda/test_bundle.py", "tests/cuda/test_emulation.py"]
    workers = min(max((os.cpu_count() or 1) // 2, 2), 6)
    suite = ["tests/cuda", f"-n{workers}", *(f"--ignore={file}" for file in others)]
    return [
        probe("host", 40),
        probe("doctor", 40),
        probe("users", 20),
        probe("namespaces", 20),
        probe("restart-driver", 15),
        probe("sandbox", 40),
        probe("kill-daemon", 45),
        Step("suite", 170, [*pytest, *suite]),
        Step("benchmark", 100, ["-m", "cuda.bundle.benchmark"]),
        Step("cleanup", 100, [*pytest, cleanup]),
        Step("chaos", 60, [*pytest, chaos]),
    ]


def stop(process: subprocess.Popen[bytes]) -> None:
    """An interruption lets it say where it was, and stop its servers."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(SECONDS_TO_STOP)
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(SECONDS_TO_STOP)  # One that is stuck in the driver never ends.


def run_step(step: Step, seconds: float, report: TextIO) -> str:
    """Gives its outcome. Its output goes straight to the report, so a crash loses none."""
    env = {"TENSORLEASE_TEST_CUDA": "hardware", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    process = subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", *step.arguments],
        cwd=ROOT,
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        stdout=report,
        stderr=report,
        start_new_session=True,
    )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "hung"
    finally:
        if process.returncode is None:
            stop(process)
    return "ok" if status == 0 else f"failed ({status})" if status > 0 else f"crashed ({-status})"


def run_steps(steps: list[Step], path: Path, patience: float = 1) -> bool:
    """Says whether all but the probes passed. The report ends with a summary, come what may."""
    deadline = time.monotonic() + patience * SECONDS
    outcomes = {step.name: "not run" for step in steps}
    path.write_text("")
    with path.open("a", buffering=1) as report:
        try:
            for step in steps:
                started = time.monotonic()
                if started >= deadline:
                    break
                print(f"\n##### {step.name}", file=report)
                print(f"{step.name}...", flush=True)
                outcomes[step.name] = "interrupted"
                outcome = run_step(step, min(patience * step.seconds, deadline - started), report)
                outcomes[step.name] = f"{outcome} after {time.monotonic() - started:.0f} s"
        finally:
            summary = "".join(f"{name:16}{outcome}\n" for name, outcome in outcomes.items())
            report.write(f"\n##### summary\n{summary}")
            print(f"\n{summary}\nThe report is {path}")
    return all(step.is_probe or outcomes[step.name].startswith("ok") for step in steps)


def main() -> int:
    names = [step.name for step in all_steps("")]
    parser = argparse.ArgumentParser(prog="run", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--report", type=Path, default=Path("gpu-report.txt"), help="default: %(default)s")
    add("--only", nargs="+", choices=names, default=names, metavar="STEP", help=", ".join(names))
    add("-k", default="", metavar="EXPRESSION", help="chooses tests, as for pytest")
    add("--patience", type=float, default=1, metavar="FACTOR", help="multiplies each time limit")
    add("--keep", action="store_true", help="leaves the parts unpacked, for another run")
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    steps = [step for step in all_steps(options.k) if step.name in options.only]
    return 0 if run_steps(steps, options.report.absolute(), options.patience) else 1


if __name__ == "__main__":
    sys.exit(main())
