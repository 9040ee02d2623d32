"""Shows that the simulation can fail: removes one safeguard at a time, and expects it to notice.

Each mutant is the broker with one source file changed, compiled in a scratch folder, and linked
ahead of the broker's library. `build/bin/broker_tests` must have been built, with Ninja.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
BUILD = ROOT / "build"
BROKER = ROOT / "daemon/broker"


class Mutant(NamedTuple):
    safeguard: str
    file: str
    original: str
    changed: str
    complaint: str


MUTANTS = [
    Mutant(
        "the pin",
        "lease/pin.cc",
        "held.ConflictsWith(range, access) &&",
        "false &&",
        "no request writes what another uses",
    ),
    Mutant(
        "the fence",
        "request/request_reply.cc",
        "has_regions && !error.settled()",
        "false",
        "a request that has settled touches no memory",
    ),
    Mutant(
        "the wait in borrowed memory",
        "request/request.cc",
        "pin.In().IsReady() && !pin.OverlapsAbandonedRequest()",
        "pin.In().IsReady()",
        "may overwrite the answer",
    ),
    Mutant(
        "the channel of a sequence",
        "sequence/turn.cc",
        "last.channel_ != 0 && last.channel_ == ChannelFor(plan)",
        "true",
        "the steps of a sequence run in order",
    ),
    Mutant(
        "a refund",
        "lease/region.cc",
        "charges_.clear();",
        "new Charges(std::move(charges_));",
        "every charge is refunded",
    ),
]


def with_output(command, output):
    command[command.index("-o") + 1] = str(output)
    return command


def build(mutant, folder):
    source = BROKER / mutant.file
    text = source.read_text()
    if text.count(mutant.original) != 1:
        sys.exit(f"{source} no longer has this once: {mutant.original}")
    changed = folder / source.name
    changed.write_text(text.replace(mutant.original, mutant.changed))

    sources = [changed if file == source else file for file in sorted(BROKER.rglob("*.cc"))]
    whole = folder / "whole.cc"
    whole.write_text("".join(f'#include "{file}"\n' for file in sources))

    entries = json.loads((BUILD / "compile_commands.json").read_text())
    entry = next(entry for entry in entries if "tensorlease_broker.dir" in entry["command"])
    compiler = with_output(shlex.split(entry["command"]), folder / "mutant.o")
    compiler[compiler.index(entry["file"])] = str(whole)
    subprocess.run([*compiler, "-O0", "-w"], cwd=BUILD, check=True)

    ask_ninja = ["ninja", "-t", "commands", "-s", "bin/broker_tests"]
    # CMake's link line is ": && COMMAND && ...".
    line = subprocess.check_output(ask_ninja, cwd=BUILD, text=True).split(" && ")[1]
    linker, *arguments = with_output(shlex.split(line), folder / "tests")
    subprocess.run([linker, folder / "mutant.o", *arguments], cwd=BUILD, check=True)
    return folder / "tests"


def main():
    for mutant in MUTANTS:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                build(mutant, Path(folder)),
                "--gtest_filter=*.PromisesHold*:ClientRegions.*",
            ]
            run = subprocess.run(command, capture_output=True, text=True, check=False)
        output = run.stdout + run.stderr
        if run.returncode == 0 or mutant.complaint not in output:
            sys.exit(f"without {mutant.safeguard}, the simulation did not object as due:\n{output}")
        print(f"without {mutant.safeguard}, the simulation reports: {mutant.complaint}")


if __name__ == "__main__":
    main()
