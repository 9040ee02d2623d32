"""What a part of the benchmark hands back: figures for the JSON, tables to read, and verdicts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from bench.turns import Timing


@dataclass
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass
class Target:
    what: str
    relation: Literal["at most", "at least"]
    bound: float
    unit: str
    reached: Mapping[str, float]
    """By case, such as the size. A target with one case need not name it."""
    missed: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.missed = [case for case, figure in self.reached.items() if not self._allows(figure)]

    def _allows(self, figure: float) -> bool:
        return figure <= self.bound if self.relation == "at most" else figure >= self.bound


@dataclass
class Comparison:
    """One cell of the table in docs/performance.md. Its row is named by the first two fields."""

    program: str
    baseline: str
    column: str
    program_us: float
    baseline_us: float


@dataclass
class Findings:
    figures: Any
    tables: list[Table]
    targets: list[Target] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)
    """For docs/performance.md too: the figures that do not fit its table."""


def median_and_spread(timing: Timing) -> str:
    return f"{timing.p50_us:,.0f} ({timing.spread:.0%})"


def timing_table(title: str, timings: Mapping[str, Timing]) -> Table:
    first = next(iter(timings.values()))
    rows = [
        [
            name,
            median_and_spread(timing),
            f"{timing.p99_us:,.0f}",
            f"{timing.cpu_us:,.0f}",
            f"{timing.p50_us / first.p50_us:.2f}",
        ]
        for name, timing in timings.items()
    ]
    header = ["", "p50 (spread)", "p99", "CPU", "p50 / the first's"]
    return Table(f"{title}, in microseconds", header, rows)


def by_size(
    title: str, columns: Mapping[str, Mapping[str, Any]], cell: Callable[[Any], str]
) -> Table:
    names = next(iter(columns.values()))
    rows = [[name, *(cell(column[name]) for column in columns.values())] for name in names]
    return Table(title, ["", *columns], rows)
