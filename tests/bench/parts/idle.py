"""A daemon that has nothing to do: how soon it is ready, and what it then costs."""

import contextlib
import os
import statistics
import time
from dataclasses import astuple, dataclass

from api.lane_wire import LaneWire
from bench.findings import Findings, Table, Target
from bench.idlers import idle_sessions
from bench.processes import cpu_clock
from bench.rig import Rig, Settings
from support import DEADLINE, Daemon, Triton
from tensorlease.v1 import tensorlease_pb2 as pb

SESSIONS = 100
POLL_SECONDS = 0.001


@dataclass
class Idle:
    ready_ms: float
    resident_mb: float
    cpu_percent: float
    threads: int
    threads_with_sessions: int


LABELS = (
    "From its start until it says that Triton is ready, ms",
    "Resident memory, MB",
    "Use of one core, %",
    "Threads",
    f"Threads with {SESSIONS} sessions",
)


def run(rig: Rig, settings: Settings) -> Findings:
    ready = statistics.median(time_start(rig.triton) for _ in range(settings.restarts))
    daemon = rig.daemon
    clock, seconds = cpu_clock([daemon.pid]), 3 * settings.rounds * settings.turn
    before = clock()
    time.sleep(seconds)
    busy, resident, threads = clock() - before, daemon.resident_bytes(), count_threads(daemon)
    with idle_sessions(daemon.socket, leases_each=0) as open_sessions:
        open_sessions(SESSIONS)
        found = Idle(
            ready * 1e3, resident / 1e6, 100 * busy / seconds, threads, count_threads(daemon)
        )

    rows = [[label, f"{figure:.3g}"] for label, figure in zip(LABELS, astuple(found), strict=True)]
    added = found.threads_with_sessions - found.threads
    targets = [
        Target("Idle: memory", "at most", 25, " MB", {"": found.resident_mb}),
        Target("Idle: use of one core", "at most", 1, "%", {"": found.cpu_percent}),
        Target(f"Idle: threads for {SESSIONS} sessions", "at most", 0, "", {"": added}),
        Target("Ready after its start", "at most", 100, " ms", {"": found.ready_ms}),
    ]
    return Findings(found, [Table("An idle daemon", ["", "Measured"], rows)], targets)


def count_threads(daemon: Daemon) -> int:
    return len(os.listdir(f"/proc/{daemon.pid}/task"))


def time_start(triton: Triton) -> float:
    with contextlib.closing(Daemon(triton, http=True)) as daemon:
        start = time.perf_counter()
        daemon.launch()
        while not says_ready(daemon):
            if time.perf_counter() > start + DEADLINE:
                raise RuntimeError(f"the daemon is not ready:\n{daemon.log()}")
            time.sleep(POLL_SECONDS)
        return time.perf_counter() - start


def says_ready(daemon: Daemon) -> bool:
    try:
        with contextlib.closing(LaneWire(daemon.socket)) as wire:
            return bool(wire.start("Ready", pb.ReadyRequest()).result().ready)
    except (FileNotFoundError, ConnectionRefusedError):
        return False
