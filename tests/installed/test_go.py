"""The Go module in a user's project, and those of its own tests that need a daemon."""

import re

import pytest

from installed.readme import readme_example
from support import ROOT
from support.repository import identity_config

DAEMON_TESTS = re.findall(
    r"^func (TestDaemon\w+)", (ROOT / "client-stubs/go/daemon_test.go").read_text(), re.MULTILINE
)


def test_the_readme_works_with_a_clone(outside, clone, triton, daemon):
    project = outside("go")
    project.run("go", "mod", "init", "example.invalid/app")
    project.run("sh", "-ec", readme_example("go", "sh"), env={"CLONE": str(clone.path)})
    project.write("main.go", readme_example("go"))
    # Everything else was downloaded for the library, and the library itself must never be.
    project.run("go", "mod", "tidy", env={"GOPROXY": "off", "GOSUMDB": "off"})

    triton.load("simple")
    printed = project.run("go", "run", ".", env={"TENSORLEASE_SOCKET": daemon.socket})
    doubles = " ".join(str(2 * number) for number in range(1, 17))
    assert printed.splitlines() == [f"[{doubles}]", "10", "11", "12"]


@pytest.mark.parametrize("name", DAEMON_TESTS)
def test_with_a_daemon(name, outside, triton, make_daemon):
    project = outside("go")
    triton.load("echo", "classifier", "running_sums")
    triton.add_model("changing", identity_config("INT32"))
    daemon = make_daemon(config={"limits": {"total": {"memory": "64MiB"}}})
    flags = ["-test.v", "-test.timeout=2m", f"-test.run=^{name}$"]
    env = {"TENSORLEASE_SOCKET": daemon.socket}
    assert f"--- PASS: {name}" in project.run(project.output / "daemon-tests", *flags, env=env)
