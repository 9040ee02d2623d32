"""The daemon keeps the inputs of an ensemble that failed until the client has unmapped them."""

import numpy as np
import pytest

from conformance.driver import refused
from conformance.tensors import ints
from support import wait_until


@pytest.fixture
def triton(make_triton):
    """What stays registered would outlast the test."""
    return make_triton(["branches"])


@pytest.fixture
def daemon(make_daemon, triton):
    daemon = make_daemon(triton)
    yield daemon
    # With a new Triton nothing is left to keep, and the daemon must stop without a trace.
    assert triton.running
    triton.models = []
    triton.restart()
    wait_until(lambda: triton.registrations(), "the daemon to find the new Triton")


def test_closing_the_client_frees_the_inputs_while_its_process_lives_on(driver, daemon):
    client = driver.connect(socket=daemon.socket)
    inputs = {"NUMBER": ints(-1), "MATRIX": np.ones((256, 1024), np.float32)}
    with refused("MODEL_FAILED", "-1 is negative"):
        client.model("branches").infer(inputs)
    assert daemon.status()["leases"]
    client.close()
    wait_until(lambda: not daemon.status().get("leases"), "the leases to go")
    assert driver.alive
