"""One request at a time, at each size, from every contender of every language.

bench/contenders.py and programs/README.md say what each contender does for a request. The spread is
the interquartile range of a contender's medians in each round, relative to its p50.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

from bench import contenders as python
from bench import other_languages as other
from bench import summary
from bench.findings import Findings, Table, Target, by_size, median_and_spread
from bench.rig import Rig, Settings, progress
from bench.turns import Timing, fastest, interleave, line_up
from bench.workloads import SIZES, probe

SMALL = ("64 B", "64 KiB", "588 KiB")
LARGE = ("6 MB", "19 MB")


@dataclasses.dataclass
class RoundTrip(Timing):
    ratio: float
    """p50 over that of the reference."""


Trips = Mapping[str, Mapping[str, RoundTrip]]
"""By size, then by contender."""


def run(rig: Rig, settings: Settings) -> Findings:
    # Until glibc has freed a large block, it gives each inline request fresh pages. That is several
    # times slower, and which contender paid for it would be chance.
    bytearray(30 << 20)
    trips = {}
    field = python.contenders(rig) | python.with_other_settings(rig)
    with other.start_programs(rig, settings.languages, settings.turn) as programs:
        for label, size in SIZES.items():
            with line_up(field, probe(size)) as turns:
                progress(f"round trips of {label}")
                for name, program in programs.items():
                    turns[name] = functools.partial(program.take_turn, size)
                trips[label] = with_ratios(interleave(turns, settings.rounds, settings.turn))
    return Findings(
        trips,
        tables(trips),
        targets(trips, settings.languages),
        [cell for size, row in trips.items() for cell in summary.comparisons(size, row)],
        [describe_polling(trips["64 B"])],
    )


def describe_polling(row: Mapping[str, Timing]) -> str:
    polling, sleeping = row[python.IO_INFER], row[python.WITHOUT_POLLING]
    return (
        f"Polling changes the round trip of `io.infer` with 64 B by "
        f"{polling.p50_us / sleeping.p50_us - 1:+.0%}, and its processor time by "
        f"{polling.cpu_us / sleeping.cpu_us - 1:+.0%}."
    )


def with_ratios(timings: Mapping[str, Timing]) -> dict[str, RoundTrip]:
    reference = timings[python.REFERENCE].p50_us
    return {
        name: RoundTrip(**dataclasses.asdict(timing), ratio=timing.p50_us / reference)
        for name, timing in timings.items()
    }


def tables(trips: Trips) -> list[Table]:
    cells = {
        "p50 in microseconds, and its spread": median_and_spread,
        f"p50 relative to {python.REFERENCE}": lambda trip: f"{trip.ratio:.2f}",
        "p99 in microseconds": lambda trip: f"{trip.p99_us:,.0f}",
    }
    return [by_size(f"Round trip: {title}", trips, cell) for title, cell in cells.items()]


def targets(trips: Trips, languages: list[str]) -> list[Target]:
    def within(what: str, bound: float, ours: str, theirs: tuple[str, ...], sizes=SIZES) -> Target:
        return Target(what, "at most", bound, "x", time_over(trips, ours, theirs, sizes))

    def faster(what: str, bound: float, theirs: tuple[str, ...], sizes=SIZES) -> Target:
        ratios = time_over(trips, python.MODEL_INFER, theirs, sizes)
        return Target(what, "at least", bound, "x", {size: 1 / ratios[size] for size in sizes})

    io, grpc, kept = python.IO_INFER, (python.REFERENCE,), python.KEPT
    found = [
        within("io.infer / kept region over gRPC, to 588 KiB", 0.65, io, grpc, SMALL),
        within("io.infer / the fastest kept region, to 588 KiB", 0.75, io, kept, SMALL),
        within("io.infer / the fastest kept region, from 6 MB", 1.0, io, kept, LARGE),
        faster("Inline / model.infer", 1, python.INLINE),
        faster("Inline / model.infer, at 19 MB", 20, python.INLINE, ["19 MB"]),
        within("A kept region on the socket / direct gRPC", 1.4, python.DROP_IN, grpc),
        within(
            "Inline on the socket / direct gRPC, from 588 KiB",
            1.0,
            python.INLINE_DROP_IN,
            python.INLINE[1:],
            ("588 KiB", *LARGE),
        ),
    ]
    if "cpp" in languages:
        cpp, direct, relay = other.CPP_LIBRARY, (other.CPP_DIRECT,), other.BARE_RELAY
        tails = {size: row[cpp].p99_us / row[relay].p99_us for size, row in trips.items()}
        found += [
            within("C++ library / direct gRPC, to 588 KiB", 0.85, cpp, direct, SMALL),
            within("C++ library / bare relay", 1.1, cpp, (relay,)),
            Target("C++ library / bare relay, p99", "at most", 1.3, "x", tails),
            within("C++ generated stubs / direct gRPC", 1.4, other.CPP_STUBS, direct),
        ]
    if "go" in languages:
        found.append(within("Go library / direct gRPC", 1.4, other.GO_LIBRARY, (other.GO_DIRECT,)))
    return found


def time_over(
    trips: Trips, ours: str, theirs: tuple[str, ...], sizes: Iterable[str]
) -> dict[str, float]:
    """At each size, our p50 over that of the fastest of theirs."""
    return {size: trips[size][ours].p50_us / fastest(trips[size], theirs) for size in sizes}
