"""Gives a daemon to each test in the crate's with_daemon/."""

import re
import subprocess

import pytest

from conformance.languages import environment_of, output_of
from support import DEADLINE, ROOT
from support.repository import identity_config

NAMES = [
    f"{source.stem}::{name}".removeprefix("main::")
    for source in sorted((ROOT / "client-stubs/rust/tests/with_daemon").glob("*.rs"))
    for name in re.findall(r"^#\[ignore.*\nasync fn (\w+)", source.read_text(), re.MULTILINE)
]
ONE_SLOT = "sequence_batching { max_sequence_idle_microseconds: 3600000000 }"


@pytest.mark.parametrize("name", NAMES)
def test_with_a_daemon(name, triton, surroundings):
    triton.load("repeat", "image_sum")
    if not triton.is_loaded("one_slot"):
        triton.add_model("one_slot", identity_config("INT32", [1]) + ONE_SLOT)
    environment = environment_of("rust") | surroundings
    done = subprocess.run(
        [output_of("rust") / "with_daemon", "--ignored", "--exact", name],
        env=environment,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert "ok. 1 passed" in done.stdout, done.stdout + done.stderr
