"""Scenarios that ask more than all six clients promise. A library's own tests may import them."""

import os
import signal
import time

import numpy as np

from conformance.driver import refused
from conformance.tensors import four, same
from support.repository import identity_config


def assert_echoes(infer, inputs):
    assert same(infer(inputs)["OUTPUT0"], inputs["INPUT0"])


def test_a_model_that_is_reloaded_with_another_type_is_followed(client, triton):
    integers, floats = ({"INPUT0": np.arange(600, dtype=each)} for each in (np.int32, np.float32))
    triton.add_model("reloaded", identity_config("INT32", [600]))
    model = client.model("reloaded")
    pool = model.make("pool", size=1)
    assert_echoes(model.infer, integers)

    triton.add_model("reloaded", identity_config("FP32", [600]))
    assert_echoes(model.infer, floats)
    outdated = pool.make("acquire")
    with refused("MODEL_CHANGED"):
        outdated.run(integers)
    outdated.close()
    assert_echoes(pool.make("acquire").run, floats)


def test_a_pool_replaces_the_leases_that_a_stop_took(client, daemon):
    model = client.model("slow")
    pool = model.make("pool", size=2)
    daemon.end(signal.SIGTERM)
    time.sleep(0.5)  # A call made before the client has noticed may rightly fail.
    daemon.start()
    assert_echoes(model.infer, four(1))
    assert_echoes(pool.make("acquire").run, four(2))


def test_a_timeout_holds_while_the_daemon_is_frozen(client, daemon):
    lease = client.model("slow").make("lease")
    assert_echoes(lease.run, four(1))
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        with refused("TIMEOUT", outcome="UNKNOWN"):
            lease.run(timeout_ms=50)
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    assert_echoes(lease.run, four(2))
