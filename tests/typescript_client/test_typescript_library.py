"""Runs the tests in client-stubs/typescript/test that need a daemon, each against its own."""

import contextlib
import json
import re
import shutil
import subprocess

import pytest

from conformance.languages import environment_of
from cuda.harness.emulation import Emulation
from cuda.harness.machine import Machine
from support import ROOT
from support.repository import identity_config

FOLDER = ROOT / "client-stubs/typescript/test"
FILES = {
    name: file
    for file in (FOLDER / f"{topic}.test.js" for topic in ("daemon", "memory", "waiting"))
    for name in re.findall(r'^test\("(.+?)"', file.read_text(), re.MULTILINE)
}


def run(name, daemon):
    gate = json.dumps(daemon.triton.gate().parameters)
    given = {"TENSORLEASE_SOCKET": daemon.socket, "CLOSED_GATE": gate}
    printed = subprocess.run(
        ["node", "--test-reporter=tap", f"--test-name-pattern=^{name}$", FILES[name]],
        cwd=FOLDER,
        env=environment_of("typescript") | given,
        stdout=subprocess.PIPE,
        text=True,
        timeout=120,
    ).stdout
    assert "\n# pass 1\n# fail 0\n" in printed, printed


@pytest.mark.parametrize("name", [name for name in FILES if "GPU" not in name])
def test_with_a_daemon(name, triton, make_daemon):
    triton.load("echo", "slow", "identity_uint64", "running_sums")
    triton.load("simple", "repeat", "running_sum")
    triton.add_model("changing", identity_config("INT32"))
    run(name, make_daemon(http=True, config={"models": {"slow": {"max_in_flight": 1}}}))


@pytest.mark.parametrize("name", [name for name in FILES if "GPU" in name])
def test_with_an_emulated_gpu(name, make_daemon, tmp_path):
    machine = Machine(Emulation(tmp_path))
    with contextlib.closing(machine), machine.upstream() as triton:
        triton.load("slow")
        daemon = make_daemon(triton, env=machine.env())
        run(name, daemon)
        daemon.stop()


def test_the_linter_refuses_an_import_circle_even_of_types(tmp_path):
    shutil.copy(FOLDER.parent / "biome.json", tmp_path)
    for own, other in ("AB", "BA"):
        source = f'import type {{ {other} }} from "./{other}.js";\nexport type {own} = {other}[];\n'
        (tmp_path / f"{own}.ts").write_text(source)
    linted = subprocess.run(
        [FOLDER.parent / "node_modules/.bin/biome", "lint"],
        cwd=tmp_path,
        env=environment_of("typescript"),
        capture_output=True,
        text=True,
    )
    assert linted.returncode != 0
    assert "noImportCycles" in linted.stderr
