"""Compares the daemon with Triton alone, on models and traffic that are made from seeds."""

import argparse
import random
import sys
import time

from demo.signals import exit_on_signals
from differential.compare import check, start_servers
from support import DEADLINE
from support.daemon import replace_triton

# Triton reads its whole repository at each load, so a long run starts afresh now and then.
CASES_FOR_EACH_TRITON = 240


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev soak differential", description=__doc__)
    add = parser.add_argument
    add("--cases", type=int, default=2400, help="default: 2400")
    add("--seed", type=int, default=random.randrange(10**6), help="the first; default: a new one")
    add("--patience", type=float, default=DEADLINE, help="seconds until a case counts as hung")
    arguments = parser.parse_args()
    if arguments.cases < 1 or arguments.seed < 0 or not arguments.patience > 0:
        parser.error("--cases and --patience must be positive, and --seed cannot be negative")
    exit_on_signals()

    seeds = range(arguments.seed, arguments.seed + arguments.cases)
    print(f"differential: {len(seeds)} cases from seed {seeds[0]}", flush=True)
    started, failed = time.monotonic(), []
    for first in range(0, len(seeds), CASES_FOR_EACH_TRITON):
        with start_servers() as servers:
            for seed in seeds[first : first + CASES_FOR_EACH_TRITON]:
                if report := check(servers, seed, arguments.patience):
                    print(report, end="\n\n", flush=True)
                    failed.append(seed)
            # The inputs of a failed ensemble stay registered for as long as that Triton runs.
            replace_triton(servers.triton, servers.daemons)
    if failed:
        sys.exit(f"differential: {len(failed)} of {len(seeds)} cases differ: seeds {failed}")
    print(f"differential: all passed in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
