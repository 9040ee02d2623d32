"""Gives a daemon to each test in client-stubs/rust/tests/with_daemon.rs."""

import re
import subprocess

import pytest

from conformance.languages import environment_of, output_of
from support import DEADLINE, ROOT

SOURCE = ROOT / "client-stubs/rust/tests/with_daemon.rs"
NAMES = re.findall(r"^#\[ignore.*\nasync fn (\w+)", SOURCE.read_text(), re.MULTILINE)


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
