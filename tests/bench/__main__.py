"""Measures tensorlease beside tritonclient on a real Triton. docs/performance.md has the method."""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path

from bench import kills, overload, restarts, round_trips
from bench.contenders import MODEL, contenders
from bench.report import Results, describe_machine, markdown
from demo.signals import exit_on_signals
from support import BUILD, Daemon, Triton


def positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (number := convert(text)) < math.inf:
            raise ValueError
        return number

    return positive_number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--rounds", type=positive(int), default=20, help="turns of each contender at each size")
    add("--turn", type=positive(float), default=0.07, help="seconds of each turn")
    add("--kills", type=positive(int), default=20, help="clients killed for each time bound")
    add("--restarts", type=positive(int), default=10, help="times that Triton is killed")
    add("--burst", type=positive(float), default=3.0, help="seconds of overload")
    add("--json", type=Path, default=BUILD / "bench.json", help="where the results go as JSON")
    arguments = parser.parse_args()
    if arguments.json.is_dir() or not arguments.json.parent.is_dir():
        parser.error(f"--json needs a file in a folder that exists, not {arguments.json}")
    return arguments


def progress(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


def measure(
    triton: Triton, over_http: Daemon, over_grpc: Daemon, arguments: argparse.Namespace
) -> Results:
    triton.add_model(MODEL, BUILD / "tests/bench" / MODEL)
    field = contenders(triton, over_http, over_grpc)
    trips = {}
    for label, size in round_trips.SIZES.items():
        progress(f"round trips of {label}")
        trips[label] = round_trips.measure(field, size, arguments.rounds, arguments.turn)
    check_route(over_http, used="http_requests", unused="grpc_requests")
    check_route(over_grpc, used="grpc_requests", unused="http_requests")
    progress("restarts of Triton")
    comeback = restarts.measure(triton, over_http, arguments.restarts)
    over_http.wait_for_upstream()
    over_http.wait_until_empty()

    # Python models are processes, so they come only now.
    triton.load("image_sum", "running_sum", overload.MODEL)
    progress("killed clients")
    recoveries = kills.measure(over_http, arguments.kills)
    progress("overload")
    burst = overload.measure(over_http, arguments.burst)
    machine = describe_machine(over_http)
    return Results(machine, arguments.rounds, trips, recoveries, comeback, burst)


def check_route(daemon: Daemon, used: str, unused: str) -> None:
    counters = daemon.status()["counters"]
    if counters[unused] or not counters[used]:
        raise RuntimeError(f"a daemon should have made only {used}, but counted {counters}")


def main() -> None:
    arguments = parse_arguments()
    exit_on_signals()
    with Triton() as triton, Daemon(triton, http=True) as over_http, Daemon(triton) as over_grpc:
        results = measure(triton, over_http, over_grpc, arguments)
    print(markdown(results), flush=True)
    arguments.json.write_text(json.dumps(dataclasses.asdict(results), indent=2) + "\n")
    progress(f"wrote {arguments.json}")


if __name__ == "__main__":
    main()
