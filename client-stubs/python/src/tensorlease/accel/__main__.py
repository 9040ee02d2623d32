"""`python -m tensorlease.accel`: becomes a Python that has the accelerator from its start.

Starting anew leaves the program its own `__main__`, and NumPy unimported until the program asks.
"""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from tensorlease.accel._startup import _tensorlease_hook

USAGE = """\
usage: python -m tensorlease.accel [--report] (SCRIPT | -m MODULE | -c CODE) [ARGUMENTS]

Runs a Python program that uses tritonclient, with its tensors in shared memory.

  --report  print at exit what was accelerated, and what was not and why

The daemon's socket is $TENSORLEASE_SOCKET, or else where `tensorlease serve` listens by default."""


def refuse(why: str) -> NoReturn:
    print(f"{USAGE.splitlines()[0]}\ntensorlease.accel: {why}", file=sys.stderr)
    sys.exit(2)


def main(arguments: list[str]) -> None:
    # Python's own flags come before "-m tensorlease.accel", which may be written as one word.
    *flags, module = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    letters = (flags.pop() if module == __package__ else module).partition("m")[0]
    flags += [letters] if letters != "-" else []

    report = arguments[:1] == ["--report"]
    program = arguments[report:]
    if not program:
        refuse("name a program to run")
    if program[0] in ("-h", "--help"):
        print(USAGE)
        return
    if program[0].startswith("--"):
        refuse(f"there is no option {program[0]}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        refuse("Python's flags -E, -I and -S would keep it out. Call tensorlease.accel.install()")
    environment = os.environ | _tensorlease_hook.environment(report=report)
    os.execve(sys.executable, [sys.executable, *flags, *program], environment)


if __name__ == "__main__":
    main(sys.argv[1:])
