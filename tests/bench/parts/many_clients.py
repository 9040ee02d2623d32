"""Many Python processes at once, each with a lease or a region of its own."""

from bench import contenders as python
from bench.crowd import compare_crowds, throughput_table
from bench.findings import Findings, Target
from bench.rig import Rig, Settings
from bench.workloads import SIZES, probe

SIZE = "588 KiB"
TURNS_AT_ONCE = 4
"""A crowd's turn is longer, so that each of its clients makes many requests."""


def run(rig: Rig, settings: Settings) -> Findings:
    field = python.chosen(rig, python.IO_INFER, *python.KEPT)
    found = compare_crowds(
        field, probe(SIZES[SIZE]), settings.clients, settings.rounds, TURNS_AT_ONCE * settings.turn
    )
    ours, crowd = found[python.IO_INFER], f"{settings.clients} clients"
    gain = ours.requests_per_second / max(found[name].requests_per_second for name in python.KEPT)
    targets = [
        Target(f"{crowd}: requests / the fastest kept regions", "at least", 1.2, "x", {"": gain}),
        Target(f"{crowd}: the slowest / the mean", "at least", 0.5, "x", {"": ours.least_share}),
    ]
    sentence = (
        f"{settings.clients} processes that call `io.infer` with {SIZE} make "
        f"{ours.requests_per_second:,.0f} requests a second in all, {gain:.2f} times as many as "
        "with the fastest kept regions."
    )
    table = throughput_table(f"{crowd} at once, {SIZE} each", found)
    return Findings(found, [table], targets, sentences=[sentence])
