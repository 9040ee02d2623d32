"""Runs each test of client-stubs/go/daemon_test.go against a daemon of its own."""

import pytest

from go_client.runner import names_in, run

CONFIG = {"limits": {"total": {"memory": "64MiB"}}}


@pytest.mark.parametrize("name", names_in("daemon_test.go"))
def test_with_a_daemon(name, triton, make_daemon):
    triton.load("echo", "image_sum", "running_sums")
    daemon = make_daemon(config=CONFIG)
    run(name, {"TENSORLEASE_SOCKET": daemon.socket})
