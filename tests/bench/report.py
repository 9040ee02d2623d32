"""The findings as Markdown, for a terminal and for docs/performance.md."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

from bench.findings import Findings, Table, Target
from support import Triton

BEGIN = "<!-- From here to the end, the page is written by ./dev bench --docs. -->"


def describe_machine(triton: Triton) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}, "
        f"Linux {platform.release().split('-')[0]}, "
        f"Triton {triton.call('')['version']}, "
        f"tritonclient {importlib.metadata.version('tritonclient')}, "
        f"Python {platform.python_version()}"
    )


def markdown(machine: str, rounds: int, parts: Iterable[Findings]) -> str:
    tables, targets = [], []
    for part in parts:
        tables += part.tables
        targets += part.targets
    if targets:
        header = ["", "Target", "Reached", "Verdict"]
        tables.insert(0, Table("Targets", header, [_verdict(target) for target in targets]))
    return "\n\n".join([f"Measured in {rounds} rounds on {machine}.", *map(_table, tables)])


def replace_results(page: Path, results: str) -> None:
    prose, marker, _ = page.read_text().partition(BEGIN)
    if not marker:
        raise RuntimeError(f"{page} lacks the line {BEGIN}")
    page.write_text(f"{prose}{BEGIN}\n\n{results}\n")


def _verdict(target: Target) -> list[str]:
    low, high = (_figure(pick(target.reached.values())) for pick in (min, max))
    reached = low if low == high else f"{low} to {high}"
    if not target.missed:
        verdict = "met"
    elif len(target.missed) == len(target.reached):
        verdict = "**missed**"
    else:
        verdict = f"**missed**: {', '.join(target.missed)}"
    bound = f"{target.relation} {target.bound:g}{target.unit}"
    return [target.what, bound, reached + target.unit, verdict]


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 or number == round(number) else f"{number:.2f}"


def _table(table: Table) -> str:
    """Padded, so that it reads well in a terminal too."""
    lines = [list(table.header), *([str(cell) for cell in row] for row in table.rows)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    padded = ([name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in lines)
    return f"### {table.title}\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
