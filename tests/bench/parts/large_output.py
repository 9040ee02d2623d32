"""64 bytes in and 19 MB back."""

from bench import contenders as python
from bench.findings import Findings, timing_table
from bench.rig import Rig, Settings
from bench.turns import compare
from bench.workloads import flood


def run(rig: Rig, settings: Settings) -> Findings:
    work = flood()
    rig.load_native(work.model)
    timings = compare(python.main_ways(rig), work, settings.rounds, settings.turn)
    return Findings(timings, [timing_table("19 MB back", timings)])
