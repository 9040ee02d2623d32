"""Runs each test of client-stubs/typescript/test/daemon.test.js against a daemon of its own."""

import json
import re
import subprocess

import pytest

from conformance.languages import environment_of
from support import ROOT
from support.repository import identity_config

TESTS = ROOT / "client-stubs/typescript/test/daemon.test.js"


@pytest.mark.parametrize("name", re.findall(r'^test\("(.+?)"', TESTS.read_text(), re.MULTILINE))
def test_with_a_daemon(name, triton, daemon):
    environment = environment_of("typescript")
    triton.load("echo", "slow", "detector", "identity_uint64", "classifier", "running_sums")
    triton.add_model("changing", identity_config("INT32"))
    gate = json.dumps(triton.gate().parameters)
    printed = subprocess.run(
        ["node", "--test-reporter=tap", f"--test-name-pattern=^{name}$", TESTS],
        cwd=TESTS.parent,
        env=environment | {"TENSORLEASE_SOCKET": daemon.socket, "CLOSED_GATE": gate},
        stdout=subprocess.PIPE,
        text=True,
        timeout=120,
    ).stdout
    assert "\n# pass 1\n# fail 0\n" in printed, printed
