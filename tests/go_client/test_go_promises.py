"""Runs each test of client-stubs/go/daemon_promises_test.go against a daemon of its own."""

import pytest

from conformance.library_tests import daemon, machine, surroundings, triton
from go_client.runner import names_in, run
from support.repository import identity_config

__all__ = ["daemon", "machine", "surroundings", "triton"]

ONE_SLOT = "sequence_batching { max_sequence_idle_microseconds: 3600000000 }"


@pytest.mark.parametrize("name", names_in("daemon_promises_test.go"))
def test_with_a_daemon(name, triton, surroundings):
    triton.load("repeat")
    if not triton.is_loaded("one_slot"):
        triton.add_model("one_slot", identity_config("INT32", [1]) + ONE_SLOT)
    run(name, surroundings)
