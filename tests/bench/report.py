"""The results, and their form in docs/performance.md."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.contenders import REFERENCE
from bench.kills import Recovery
from bench.overload import Overload
from bench.round_trips import RoundTrip
from support import Daemon


@dataclass
class Results:
    machine: str
    rounds: int
    round_trips: dict[str, dict[str, RoundTrip]]
    """By size, then by contender."""
    kills: dict[str, Recovery]
    triton_restart: Recovery
    overload: Overload


def describe_machine(daemon: Daemon) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}, "
        f"Linux {platform.release().split('-')[0]}, "
        f"Triton {daemon.status()['upstream']['version']}, "
        f"tritonclient {importlib.metadata.version('tritonclient')}, "
        f"Python {platform.python_version()}"
    )


def markdown(results: Results) -> str:
    trips, overload = results.round_trips, results.overload
    sections = [
        f"Measured in {results.rounds} rounds on {results.machine}.",
        "### Round trip: p50 in microseconds, and its spread",
        by_size(trips, lambda trip: f"{trip.p50_us:,.0f} ({trip.spread:.0%})"),
        f"### Round trip: p50 relative to {REFERENCE}",
        by_size(trips, lambda trip: f"{trip.ratio:.2f}"),
        "### Round trip: p99 in microseconds",
        by_size(trips, lambda trip: f"{trip.p99_us:,.0f}"),
        "### Milliseconds from SIGKILL until",
        recoveries(results.kills),
        "### Milliseconds from a restarted Triton being ready until",
        recoveries({"a lease from before has its first answer": results.triton_restart}),
        f"### A burst on a model that serves {overload.model_rate:.0f} requests a second",
        table(
            ["", "Seconds", "Sent", "Shed", "p50, ms", "p99, ms"],
            (
                [
                    name,
                    f"{row.seconds:g}",
                    row.sent,
                    row.shed,
                    tenths(row.p50_ms),
                    tenths(row.p99_ms),
                ]
                for name, row in overload.phases.items()
            ),
        ),
    ]
    return "\n\n".join(sections)


def tenths(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def recoveries(rows: dict[str, Recovery]) -> str:
    return table(
        ["", "Kills", "p50", "Worst", "Bound"],
        (
            [name, row.kills, tenths(row.p50_ms), tenths(row.worst_ms), row.bound_ms]
            for name, row in rows.items()
        ),
    )


def by_size(trips: dict[str, dict[str, RoundTrip]], cell: Callable[[RoundTrip], str]) -> str:
    names = next(iter(trips.values()))
    rows = ([name, *(cell(column[name]) for column in trips.values())] for name in names)
    return table(["", *trips], rows)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Padded, so that it reads well in a terminal too."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    padded = ([name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
