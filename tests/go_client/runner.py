"""Finds and runs the Go client's tests that need a daemon."""

import re
import subprocess

from conformance.languages import environment_of, output_of
from support import ROOT


def names_in(file):
    source = (ROOT / "client-stubs/go" / file).read_text()
    return re.findall(r"^func (TestDaemon\w+)", source, re.MULTILINE)


def run(name, variables):
    printed = subprocess.run(
        [output_of("go") / "daemon-tests", "-test.v", "-test.timeout=2m", f"-test.run=^{name}$"],
        env=environment_of("go") | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
    assert f"--- PASS: {name}" in printed, printed[:10_000]
