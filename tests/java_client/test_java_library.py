"""Gives a daemon to the JUnit tests."""

import subprocess
from pathlib import Path

import pytest

from conformance.languages import environment_of, output_of

COUNTS = {
    source.stem: source.read_text().count("@Test")
    for source in sorted(Path(__file__).parent.glob("*Test.java"))
}


@pytest.mark.parametrize("name", COUNTS)
def test_with_a_daemon(name, triton, surroundings):
    triton.load("simple", "repeat", "image_sum")
    environment = environment_of("java") | surroundings
    done = subprocess.run(
        [output_of("java") / "junit", name],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert f"OK ({COUNTS[name]} tests)" in done.stdout, done.stdout + done.stderr
    assert not done.stderr
