"""Draws latency against size."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from bench import contenders, other_languages
from bench.turns import Timing
from bench.workloads import SIZES

ACCELERATED = "tritonclient, inline, HTTP, accelerated"

Trips = Mapping[str, Mapping[str, Timing]]

# Solid lines go through the daemon. The colours stay apart for the colour-blind.
PANELS = {
    "Python": {
        contenders.INLINE[0]: ("#D55E00", "--"),
        contenders.PER_REQUEST[0]: ("#CC79A7", "--"),
        contenders.REFERENCE: ("#E69F00", "--"),
        contenders.KEPT_HTTP: ("#555555", "--"),
        ACCELERATED: ("#D55E00", "-"),
        contenders.MODEL_INFER: ("#009E73", "-"),
        contenders.IO_INFER: ("#0072B2", "-"),
    },
    "C++": {
        other_languages.CPP_DIRECT: ("#E69F00", "--"),
        other_languages.BARE_RELAY: ("#CC79A7", "--"),
        other_languages.BARE_HTTP: ("#555555", "--"),
        other_languages.CPP_STUBS: ("#009E73", "-"),
        other_languages.CPP_LIBRARY: ("#0072B2", "-"),
    },
}


def draw(trips: Trips, accelerator: Trips, file: Path) -> None:
    """`accelerator` has the figures of that part, if it was run."""
    points: dict[str, dict[int, float]] = {}
    for label, size in SIZES.items():
        column = dict(trips[label])
        if label in accelerator:
            column[ACCELERATED] = accelerator[label]["HTTP, accelerated"]
        for name, timing in column.items():
            points.setdefault(name, {})[size] = timing.p50_us
    panels = {title: lines for title, lines in PANELS.items() if lines.keys() & points.keys()}
    figure = Figure(figsize=(5.2 * len(panels), 4.4), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, lines) in zip(row, panels.items(), strict=True):
        for name in filter(points.get, lines):
            (colour, style), (sizes, medians) = lines[name], zip(*points[name].items(), strict=True)
            axes.plot(sizes, medians, style, color=colour, marker="o", markersize=3, label=name)
        _label(axes, title)
    row[0].set_ylabel("Round trip, p50, in microseconds")
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorlease"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def _label(axes: Axes, title: str) -> None:
    axes.set(title=title, xscale="log", yscale="log", xlabel="Size of the input")
    axes.set_xticks(list(SIZES.values()), list(SIZES), rotation=30)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#E5E5E5")
    axes.legend(frameon=False, fontsize="small", loc="upper left")
