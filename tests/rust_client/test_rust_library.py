"""Gives a daemon to each test in the crate's with_daemon.rs, and runs the further scenarios."""

import re
import subprocess

import pytest

from conformance.driver import Driver
from conformance.further_scenarios import *  # noqa: F403
from conformance.languages import environment_of, output_of
from support import DEADLINE, ROOT

SOURCE = ROOT / "client-stubs/rust/tests/with_daemon.rs"
NAMES = re.findall(r"^#\[ignore.*\nasync fn (\w+)", SOURCE.read_text(), re.MULTILINE)


@pytest.fixture
def client(daemon):
    with Driver("rust") as driver:
        yield driver.connect(socket=daemon.socket)


@pytest.mark.parametrize("name", NAMES)
def test_with_a_daemon(name, surroundings):
    environment = environment_of("rust") | surroundings
    done = subprocess.run(
        [output_of("rust") / "with_daemon", "--ignored", "--exact", name],
        env=environment,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert "ok. 1 passed" in done.stdout, done.stdout + done.stderr
