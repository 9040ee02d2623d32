"""The findings as Markdown, for a terminal and for docs/performance.md."""

import importlib.metadata
import os
import platform
import re
import textwrap
from collections.abc import Collection, Iterable
from pathlib import Path

from bench.findings import Findings, Table, Target
from bench.summary import COLUMNS
from support import Triton

BEGIN = "<!-- ./dev bench --docs writes the lines from here -->"
END = "<!-- to here. -->"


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
    titled = (f"### {table.title}\n\n{_table(table)}" for table in tables)
    return "\n\n".join([f"Measured in {rounds} rounds on {machine}.", *titled])


def summary(machine: str, rounds: int, parts: Collection[Findings]) -> str:
    """One table and a few sentences, for docs/performance.md."""
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for cell in (cell for part in parts for cell in part.comparisons):
        ratio = cell.program_us / cell.baseline_us
        row = cells.setdefault((cell.program, cell.baseline), {})
        row[cell.column] = f"{_time(cell.program_us)} ({ratio:.{3 if ratio < 0.1 else 2}f})"
    rows = [[*names, *(row.get(size, "") for size in COLUMNS)] for names, row in cells.items()]
    table = Table("", ["Program", "Baseline", *COLUMNS], rows)
    sentences = [f"- {sentence}" for part in parts for sentence in part.sentences]
    listed = "\n".join(textwrap.fill(item, 110, subsequent_indent="  ") for item in sentences)
    return "\n\n".join([_table(table), listed, f"Measured in {rounds} rounds on {machine}."])


def replace_results(page: Path, results: str) -> None:
    before, _, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise RuntimeError(f"{page} lacks the lines {BEGIN} and {END}")
    page.write_text(f"{before}{BEGIN}\n\n{results}\n\n{END}{after}")


def _time(microseconds: float) -> str:
    return f"{microseconds:.0f} us" if microseconds < 999.5 else f"{microseconds / 1000:.1f} ms"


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
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
