"""A daemon with many idle sessions and leases, beside one with none.

Ten processes hold the sessions, each on a connection of its own, with leases of 4 KiB. The active
client takes turns between that daemon and an empty one. After SIGKILL, the clock stops when the
last file has gone, which is after its registration. Each figure is the median of three runs.
"""

import functools
import statistics
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from bench.contenders import lease_infer
from bench.findings import Findings, Table, Target
from bench.idlers import idle_sessions
from bench.processes import Child, children, cpu_clock
from bench.rig import Rig, Settings
from bench.turns import compare
from bench.workloads import probe
from support import DEADLINE, Daemon

LEASES_EACH = 10
PROCESSES = 10
POLL_SECONDS = 0.01
MB = 1e6
PAGE_MB = 4096 / MB
ROUNDS_PER_REPEAT = 6


@dataclass
class Load:
    opening_seconds: float
    daemon_cpu_seconds: float
    triton_cpu_seconds: float
    status_seconds: float
    reclaim_seconds: float
    added_mb: float
    resident_mb: float
    slowdown: float


LABELS = (
    "Opening and leasing, s",
    "The daemon's CPU meanwhile, s",
    "Triton's CPU meanwhile, s",
    "`tensorlease status`, s",
    "From SIGKILL until all is reclaimed, s",
    "Memory that the load added, MB",
    "The daemon's resident memory, MB",
    "An active client's p50 / with no load",
)


def run(rig: Rig, settings: Settings) -> Findings:
    counts = max(settings.sessions // 10, 1), settings.sessions
    repeats = range(max(settings.rounds // ROUNDS_PER_REPEAT, 1))
    loads = [[measure(rig, sessions, settings) for sessions in counts] for _ in repeats]
    few, many = map(median_of, zip(*loads, strict=True))
    columns = zip(LABELS, astuple(few), astuple(many), strict=True)
    rows = [[label, f"{small:.3f}", f"{large:.3f}"] for label, small, large in columns]
    title = f"Idle sessions with {LEASES_EACH} leases each"
    table = Table(title, ["", *(f"{count:,} sessions" for count in counts)], rows)

    load = f"{settings.sessions:,} idle sessions"
    growth = {
        "opening": many.opening_seconds / few.opening_seconds,
        "status": many.status_seconds / few.status_seconds,
        "reclaiming": many.reclaim_seconds / few.reclaim_seconds,
        "memory": many.added_mb / max(few.added_mb, PAGE_MB),
    }
    targets = [
        Target(f"{load}: an active client's p50", "at most", 1.1, "x", {"": many.slowdown}),
        Target(f"{load}: the daemon's memory", "at most", 150, " MB", {"": many.resident_mb}),
        Target(f"{load}: `status`", "at most", 0.5, " s", {"": many.status_seconds}),
        Target(f"{load}: all reclaimed", "at most", 5, " s", {"": many.reclaim_seconds}),
        Target(f"Time and memory, from {counts[0]:,} sessions", "at most", 10, "x", growth),
    ]
    return Findings(dict(zip(counts, (few, many), strict=True)), [table], targets)


def median_of(loads: Iterable[Load]) -> Load:
    return Load(*map(statistics.median, zip(*map(astuple, loads), strict=True)))


def measure(rig: Rig, sessions: int, settings: Settings) -> Load:
    daemon = rig.start_daemon()
    empty_mb = daemon.resident_bytes() / MB
    with children(min(PROCESSES, sessions), idle_sessions, daemon.socket, LEASES_EACH) as holders:
        clocks = [cpu_clock([server.pid]) for server in (daemon, rig.triton)]
        before = [clock() for clock in clocks]
        opening = open_all(holders, sessions)
        daemon_cpu, triton_cpu = (
            clock() - then for clock, then in zip(clocks, before, strict=True)
        )
        if (leases := len(daemon.status()["leases"])) != sessions * LEASES_EACH:
            raise RuntimeError(f"{sessions} sessions hold {leases} leases")
        status = statistics.median(time_status(daemon) for _ in range(5))
        field = {
            "loaded": functools.partial(lease_infer, daemon.socket),
            "empty": functools.partial(lease_infer, rig.daemon.socket),
        }
        timings = compare(field, probe(64), 2 * settings.rounds, settings.turn / 2)
        resident_mb = daemon.resident_bytes() / MB
        reclaim = time_reclaim(daemon, holders)
    slowdown = timings["loaded"].p50_us / timings["empty"].p50_us
    added_mb = resident_mb - empty_mb
    return Load(opening, daemon_cpu, triton_cpu, status, reclaim, added_mb, resident_mb, slowdown)


def open_all(holders: list[Child], sessions: int) -> float:
    for holder in holders:
        holder.call(0)  # Waits until it has started.
    start = time.perf_counter()
    for number, holder in enumerate(holders):
        holder.begin(len(range(number, sessions, len(holders))))
    for holder in holders:
        holder.result()
    return time.perf_counter() - start


def time_status(daemon: Daemon) -> float:
    start = time.perf_counter()
    daemon.run("status").check_returncode()
    return time.perf_counter() - start


def time_reclaim(daemon: Daemon, holders: list[Child]) -> float:
    """A file goes last, after its registration. Looking at one at a time costs next to nothing."""
    files = daemon.files()
    killed = time.perf_counter()
    for holder in holders:
        holder.process.kill()
    for file in files:
        while file.exists():
            if time.perf_counter() > killed + DEADLINE:
                raise RuntimeError(f"{file} outlives its client:\n{daemon.log()}")
            time.sleep(POLL_SECONDS)
    elapsed = time.perf_counter() - killed
    if left := daemon.registrations():
        raise RuntimeError(f"{len(left)} registrations outlive their files")
    daemon.wait_until_empty()
    return elapsed
