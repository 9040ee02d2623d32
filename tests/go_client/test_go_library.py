"""Runs each test of client-stubs/go/daemon_test.go against a daemon of its own."""

import pytest

from go_client.runner import names_in, run
from support.repository import identity_config

CONFIG = {"limits": {"total": {"memory": "64MiB"}}, "models": {"slow": {"max_in_flight": 1}}}


@pytest.mark.parametrize("name", names_in("daemon_test.go"))
def test_with_a_daemon(name, triton, make_daemon):
    triton.load("echo", "slow", "classifier", "running_sums")
    triton.add_model("changing", identity_config("INT32"))
    daemon = make_daemon(config=CONFIG)
    run(name, {"TENSORLEASE_SOCKET": daemon.socket, "CLOSED_GATE": triton.gate().path})
