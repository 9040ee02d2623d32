"""Which contenders the table in docs/performance.md compares, and what it calls them."""

from collections.abc import Mapping

from bench import contenders as python
from bench import other_languages as other
from bench.findings import Comparison
from bench.turns import Timing, fastest

LARGE_OUTPUT = "19 MB out"
COLUMNS = ("64 B", "588 KiB", "6 MB", "19 MB", LARGE_OUTPUT)

# The program and its contender, then the baseline and the contenders whose fastest stands for it.
ROWS = (
    ("Inline, on the socket", python.INLINE_DROP_IN, "inline gRPC", python.INLINE[1:]),
    ("Kept region, on the socket", python.DROP_IN, "kept region, gRPC", (python.REFERENCE,)),
    ("`model.infer`", python.MODEL_INFER, "fastest inline", python.INLINE),
    ("`model.infer`", python.MODEL_INFER, "fastest kept region", python.KEPT),
    ("`io.infer`", python.IO_INFER, "fastest kept region", python.KEPT),
    ("`io.infer`, no polling", python.WITHOUT_POLLING, "fastest kept region", python.KEPT),
    ("`io.infer`, no HTTP port", python.WITHOUT_HTTP, "fastest kept region", python.KEPT),
    ("C++ library", other.CPP_LIBRARY, "C++ gRPC", (other.CPP_DIRECT,)),
    ("C++ library", other.CPP_LIBRARY, "C++ bare HTTP", (other.BARE_HTTP,)),
)


def comparisons(column: str, timings: Mapping[str, Timing]) -> list[Comparison]:
    """The cells of one column, for the contenders that were timed."""
    return [
        Comparison(program, baseline, column, timings[ours].p50_us, fastest(timings, measured))
        for program, ours, baseline, theirs in ROWS
        if ours in timings and (measured := tuple(name for name in theirs if name in timings))
    ]
