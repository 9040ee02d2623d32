"""64 bytes in and 19 MB back."""

from bench import contenders as python
from bench import summary
from bench.findings import Findings, Target, timing_table
from bench.rig import Rig, Settings
from bench.turns import compare
from bench.workloads import flood


def run(rig: Rig, settings: Settings) -> Findings:
    work = flood()
    rig.load_native(work.model)
    field = python.main_ways(rig) | python.chosen(rig, python.INLINE_DROP_IN)
    timings = compare(field, work, settings.rounds, settings.turn)
    ratio = timings[python.INLINE_DROP_IN].p50_us / timings[python.INLINE[1]].p50_us
    return Findings(
        timings,
        [timing_table("19 MB back", timings)],
        [Target("Inline on the socket / direct gRPC, 19 MB back", "at most", 1, "x", {"": ratio})],
        summary.comparisons(summary.LARGE_OUTPUT, timings),
    )
