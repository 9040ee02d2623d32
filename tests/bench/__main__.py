"""Measures tensorlease beside tritonclient on a real Triton. docs/performance.md has the method."""

import argparse
import dataclasses
import importlib
import json
import math
from collections.abc import Callable
from pathlib import Path

from bench import report
from bench.findings import Findings
from bench.other_languages import CONTENDERS
from bench.rig import Settings, open_rig, progress, start_triton
from demo.signals import exit_on_signals
from support import BUILD, ROOT

# Modules of bench.parts, in the order in which they run. Those with Python models come last, since
# such a model is a process that stays.
PARTS = (
    "accelerator",
    *("round_trips", "large_output", "split", "polling", "costs", "many_clients", "leases"),
    *(
        "scale",
        "neighbour",
        "idle",
        "triton_restart",
        "kills",
        "overload",
        "concurrency",
        "trained",
        "video",
    ),
)
# Those whose figures docs/performance.md shows, in the order in which it does.
DOCUMENTED = (
    *("accelerator", "round_trips", "large_output", "video", "split"),
    *("concurrency", "leases", "many_clients", "neighbour", "trained"),
)
DOCS = ROOT / "docs"


def positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (number := convert(text)) < math.inf:
            raise ValueError
        return number

    return positive_number


def some_of(known: tuple[str, ...]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        given = text.replace("-", "_").replace(",", " ").split()
        if unknown := [name for name in given if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(known)}")
        return [name for name in known if name in given]

    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    add, whole, languages = parser.add_argument, positive(int), tuple(CONTENDERS)
    add("--parts", type=some_of(PARTS), default=", ".join(PARTS), help="what to measure")
    add("--languages", type=some_of(languages), default=", ".join(languages), help="besides Python")
    add("--rounds", type=whole, default=20, help="turns of each contender at each size")
    add("--turn", type=positive(float), default=0.04, help="seconds of each turn")
    add("--clients", type=whole, default=16, help="processes that make requests at once")
    add("--sessions", type=whole, default=1000, help="idle sessions, with ten leases each")
    add("--neighbour-mib", type=whole, default=1024, help="what the neighbour leases and writes")
    add("--kills", type=whole, default=20, help="clients killed for each time bound")
    add("--restarts", type=whole, default=10, help="times that Triton is killed")
    add("--burst", type=positive(float), default=3.0, help="seconds of overload")
    add("--against", type=Path, help="instead, compare round trips with this other checkout's")
    add("--json", type=Path, default=BUILD / "bench.json", help="where the results go as JSON")
    add("--plot", type=Path, help="where the plot of the round trips goes, as .svg or .png")
    add("--docs", action="store_true", help="measure only what docs/ shows, and write it there")
    add("--print-needs", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    if arguments.docs:
        if arguments.against or len(arguments.parts) < len(PARTS):
            parser.error(
                "--docs chooses the parts itself, so it cannot go with --parts or --against"
            )
        arguments.parts = [part for part in PARTS if part in DOCUMENTED]
        arguments.languages = ["cpp"]
    if arguments.against:
        if not (arguments.against / "build/bench/cpp").exists():
            parser.error(f"run ./dev bench --languages cpp in {arguments.against} first")
        arguments.parts = ["against"]
    for flag, file in [("--json", arguments.json), ("--plot", arguments.plot)]:
        if file and (file.is_dir() or not file.parent.is_dir()):
            parser.error(f"{flag} needs a file in a folder that exists, not {file}")
    if arguments.plot and arguments.plot.suffix not in (".svg", ".png"):
        parser.error(f"--plot needs a name that ends in .svg or .png, not {arguments.plot}")
    if arguments.plot and "round_trips" not in arguments.parts:
        parser.error("--plot draws the part round_trips, which --parts leaves out")
    if arguments.docs and is_quick_build():
        parser.error("--docs needs an optimised build, and this one has TENSORLEASE_QUICK")
    return arguments


def is_quick_build() -> bool:
    cache = BUILD / "CMakeCache.txt"
    return cache.exists() and "TENSORLEASE_QUICK:BOOL=ON" in cache.read_text()


def needs(arguments: argparse.Namespace) -> list[str]:
    """What ./dev must build or install for this run."""
    found = [part for part in ("costs", "trained", "video") if part in arguments.parts]
    if "round_trips" in arguments.parts:
        found += arguments.languages
    if arguments.against:
        found.append("cpp")
    if arguments.plot or arguments.docs:
        found.append("plot")
    return found


def measure(parts: list[str], settings: Settings) -> tuple[str, dict[str, Findings]]:
    found = {}
    with start_triton() as triton:
        for name in parts:
            progress(f"measuring {name}")
            with open_rig(triton) as rig:
                found[name] = importlib.import_module(f"bench.parts.{name}").run(rig, settings)
        return report.describe_machine(triton), found


def save(
    arguments: argparse.Namespace, machine: str, found: dict[str, Findings], summary: str
) -> None:
    results = {
        "machine": machine,
        "rounds": arguments.rounds,
        "summary": summary,
        "targets": [target for part in found.values() for target in part.targets],
        **{name: part.figures for name, part in found.items()},
    }
    arguments.json.write_text(json.dumps(results, indent=2, default=dataclasses.asdict) + "\n")
    progress(f"wrote {arguments.json}")
    for file in filter(None, [arguments.plot, arguments.docs and DOCS / "latency.svg"]):
        from bench import plot  # Only this needs Matplotlib.

        accelerator = found["accelerator"].figures if "accelerator" in found else {}
        plot.draw(found["round_trips"].figures, accelerator, file)
        progress(f"wrote {file}")


def main() -> None:
    arguments = parse_arguments()
    if arguments.print_needs:
        print(*needs(arguments))
        return
    exit_on_signals()
    names = [field.name for field in dataclasses.fields(Settings)]
    settings = Settings(**{name: getattr(arguments, name) for name in names})
    machine, found = measure(arguments.parts, settings)
    print(report.markdown(machine, arguments.rounds, found.values()), flush=True)
    shown = [found[part] for part in DOCUMENTED if part in found]
    summary = report.summary(machine, arguments.rounds, shown)
    if arguments.docs:
        report.replace_results(DOCS / "performance.md", summary)
        progress(f"wrote {DOCS / 'performance.md'}")
    save(arguments, machine, found, summary)


if __name__ == "__main__":
    main()
