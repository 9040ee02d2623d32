"""The npm tarball in a user's project, and those of the library's own tests that need a daemon."""

import json
import re
import shutil

import pytest

from installed.readme import readme_example
from support import ROOT
from support.repository import identity_config

LIBRARY = ROOT / "client-stubs/typescript"
DAEMON_TESTS = re.findall(
    r'^test\("(.+?)"', (LIBRARY / "test/daemon.test.js").read_text(), re.MULTILINE
)


def test_the_readme_works_with_the_tarball(outside, clone, tmp_path, triton, daemon):
    own_clone = tmp_path / "clone"  # Packing builds in it.
    for folder in ("proto", "client-stubs/typescript"):
        shutil.copytree(clone.path / folder, own_clone / folder)
    project = outside("typescript")
    project.write("package.json", json.dumps({"type": "module"}))
    env = {"CLONE": str(own_clone), "npm_config_prefer_offline": "true"}
    project.run("sh", "-ec", readme_example("typescript", "sh"), env=env)
    shutil.rmtree(own_clone)

    project.write("main.ts", readme_example("typescript", "ts"))
    types = ["--types", "node", "--typeRoots", LIBRARY / "node_modules/@types"]
    compiler = LIBRARY / "node_modules/.bin/tsc"
    project.run(compiler, "--strict", "--module", "nodenext", *types, "main.ts")

    triton.load("simple")
    printed = project.run("node", "main.js", env={"TENSORLEASE_SOCKET": daemon.socket})
    rows = [range(2, 33, 2), [10] * 16, [11] * 16, [12] * 16]
    assert printed.splitlines() == [" ".join(map(str, row)) for row in rows]


@pytest.mark.parametrize("name", DAEMON_TESTS)
def test_with_a_daemon(name, outside, triton, daemon):
    project = outside("typescript")
    triton.load("echo", "slow", "identity_uint64", "classifier", "running_sums")
    triton.add_model("changing", identity_config("INT32"))
    env = {"TENSORLEASE_SOCKET": daemon.socket, "CLOSED_GATE": json.dumps(triton.gate().parameters)}
    flags = ["--test-reporter=tap", f"--test-name-pattern=^{name}$"]
    printed = project.run(
        "timeout", 120, "node", *flags, "test/daemon.test.js", env=env, cwd=LIBRARY
    )
    assert "\n# pass 1\n" in printed
