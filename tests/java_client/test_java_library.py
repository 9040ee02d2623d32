"""Gives a daemon to LibraryTest.java, and runs the further scenarios."""

import subprocess
from pathlib import Path

import pytest

from conformance.driver import Driver
from conformance.further_scenarios import *  # noqa: F403
from conformance.languages import environment_of, output_of

COUNT = Path(__file__).with_name("LibraryTest.java").read_text().count("@Test")


@pytest.fixture
def client(daemon):
    with Driver("java") as driver:
        yield driver.connect(socket=daemon.socket)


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
