"""Times how soon what a killed client held is free again.

The clock starts just before SIGKILL is sent. One client is idle and holds a lease for a 1080p
frame. Another is in the middle of a sequence on a model with one slot and an idle limit of an hour,
and the clock stops at the first answer to the next client's sequence.
"""

import statistics
import time
from dataclasses import dataclass

import tensorlease
from bench.findings import Findings, Table
from bench.rig import Rig, Settings
from demo.victim import victim
from support import DEADLINE, Daemon

POLL_SECONDS = 0.0002


@dataclass
class Recovery:
    kills: int
    p50_ms: float
    worst_ms: float
    bound_ms: float


def summarise(seconds: list[float], bound_ms: float) -> Recovery:
    return Recovery(len(seconds), statistics.median(seconds) * 1000, max(seconds) * 1000, bound_ms)


def recovery_table(title: str, recoveries: dict[str, Recovery]) -> Table:
    rows = [
        [name, row.kills, f"{row.p50_ms:.1f}", f"{row.worst_ms:.1f}", row.bound_ms]
        for name, row in recoveries.items()
    ]
    return Table(title, ["", "Kills", "p50", "Worst", "Bound"], rows)


def run(rig: Rig, settings: Settings) -> Findings:
    rig.triton.load("image_sum", "running_sum")
    daemon, found = rig.daemon, {}
    with tensorlease.connect(daemon.socket) as client:
        for name, trial, bound_ms in [
            ("an idle client's lease is reclaimed", reclaim_lease, 50),
            ("the next sequence has its first answer", start_next_sequence, 100),
        ]:
            found[name] = summarise(
                [trial(daemon, client) for _ in range(settings.kills)], bound_ms
            )
    return Findings(found, [recovery_table("Milliseconds from SIGKILL until", found)])


def reclaim_lease(daemon: Daemon, observer: tensorlease.Client) -> float:
    """Until the file, the registration and the session are all seen to be gone."""
    with victim(daemon.socket, holds="lease") as process:
        [file], [_] = daemon.files(), daemon.registrations()

        def is_left() -> bool:
            return (
                file.exists()
                or any(session.pid == process.pid for session in observer.status().sessions)
                or bool(daemon.registrations())
            )

        killed = time.perf_counter()
        process.kill()
        while is_left():
            if time.perf_counter() > killed + DEADLINE:
                raise RuntimeError(f"a killed client's lease is still there:\n{daemon.log()}")
            time.sleep(POLL_SECONDS)
        return time.perf_counter() - killed


def start_next_sequence(daemon: Daemon, successor: tensorlease.Client) -> float:
    """The model has one slot, which Triton alone would keep for the dead client for an hour."""
    model = successor.model("running_sum")
    with victim(daemon.socket, holds="sequence") as process, model.sequence() as sequence:
        killed = time.perf_counter()
        process.kill()
        answer = sequence.infer({"INPUT0": [7]}, end=True, timeout=DEADLINE)["OUTPUT0"].item()
        elapsed = time.perf_counter() - killed
    if answer != 7:
        raise RuntimeError(f"a new sequence began with the sum {answer}, not 7")
    return elapsed
