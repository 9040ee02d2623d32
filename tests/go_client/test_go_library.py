"""Runs each test of client-stubs/go/daemon_test.go against a daemon of its own."""

import re
import subprocess

import pytest

from conformance.languages import environment_of, output_of
from support import ROOT
from support.repository import identity_config

SOURCE = (ROOT / "client-stubs/go/daemon_test.go").read_text()
CONFIG = {"limits": {"total": {"memory": "64MiB"}}, "models": {"slow": {"max_in_flight": 1}}}


@pytest.mark.parametrize("name", re.findall(r"^func (TestDaemon\w+)", SOURCE, re.MULTILINE))
def test_with_a_daemon(name, triton, make_daemon):
    environment = environment_of("go")
    triton.load("echo", "slow", "classifier", "running_sums")
    triton.add_model("changing", identity_config("INT32"))
    daemon = make_daemon(config=CONFIG)
    gate = str(triton.gate().path)
    printed = subprocess.run(
        [output_of("go") / "daemon-tests", "-test.v", "-test.timeout=2m", f"-test.run=^{name}$"],
        env=environment | {"TENSORLEASE_SOCKET": daemon.socket, "CLOSED_GATE": gate},
        stdout=subprocess.PIPE,
        text=True,
    ).stdout
    assert f"--- PASS: {name}" in printed, printed
