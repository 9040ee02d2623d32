"""Long runs with real processes. docs/reliability.md has the method."""

import argparse
import random
import sys
import time

from chaos import flatness, kills, streams
from chaos.models import make_triton
from demo.signals import exit_on_signals
from support import Daemon

LOG_LINES_SHOWN = 40
PARTS = {
    "chaos": (kills, {"clients": 1000, "daemons": 50, "hand_overs": 25, "tritons": 20}),
    "streams": (streams, {"streams": 50_000, "never_pausing": 0}),
    "flatness": (flatness, {"leases": 100_000, "sessions": 10_000}),
}


def count(text):
    if (number := int(text)) < 0:
        raise ValueError
    return number


def parse_arguments():
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    for name, (module, sizes) in PARTS.items():
        part = parts.add_parser(name, description=module.__doc__)
        for size, default in sizes.items():
            flag = f"--{size.replace('_', '-')}"
            part.add_argument(flag, type=count, default=default, help=f"default: {default}")
        if module is not flatness:
            seed = random.randrange(10**6)
            part.add_argument("--seed", type=count, default=seed, help="default: a new one")
    return vars(parser.parse_args())


def main():
    arguments = parse_arguments()
    part = arguments.pop("part")
    print(f"{part}:", ", ".join(f"{name} {value}" for name, value in arguments.items()), flush=True)
    exit_on_signals()
    started = time.monotonic()
    with make_triton() as triton, Daemon(triton, http=True) as daemon:
        try:
            figures = PARTS[part][0].run(triton, daemon, **arguments)
        except Exception:
            for server in (triton, daemon):
                lines = server.log().splitlines()[-LOG_LINES_SHOWN:]
                print(f"The end of the log of {server.name}:", *lines, sep="\n", file=sys.stderr)
            raise
    for name, value in figures.items():
        print(f"  {name}: {value}")
    print(f"{part} passed in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
