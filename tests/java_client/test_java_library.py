"""Gives a daemon to LibraryTest.java."""

import subprocess
from pathlib import Path

from conformance.languages import environment_of, output_of

COUNT = Path(__file__).with_name("LibraryTest.java").read_text().count("@Test")


def test_with_a_daemon(surroundings):
    environment = environment_of("java") | surroundings
    done = subprocess.run(
        [output_of("java") / "junit", "LibraryTest"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert f"OK ({COUNT} tests)" in done.stdout, done.stdout + done.stderr
    assert not done.stderr
