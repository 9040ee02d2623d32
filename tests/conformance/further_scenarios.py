"""Scenarios that ask more than all six clients promise. A library's own tests may import them."""

import signal
import time

import numpy as np

from conformance.driver import Handle, refused
from conformance.tensors import four, ints, noise, same
from conformance.test_gpu import MODEL, lease_on_gpu
from conformance.test_promises import stopped
from conformance.test_restarts import end
from cuda.harness.emulation import Status
from support.repository import identity_config


def assert_echoes(infer, inputs):
    assert same(infer(inputs)["OUTPUT0"], inputs["INPUT0"])


def test_a_model_that_is_reloaded_with_another_type_is_followed(client, triton):
    integers, floats = ({"INPUT0": np.arange(600, dtype=each)} for each in (np.int32, np.float32))
    triton.add_model("reloaded", identity_config("INT32", [600]))
    model = client.model("reloaded")
    idle, busy = model.make("pool", size=1), model.make("pool", size=1)
    outdated = busy.make("acquire")
    assert_echoes(model.infer, integers)

    triton.add_model("reloaded", identity_config("FP32", [600]))
    assert_echoes(model.infer, floats)
    assert_echoes(idle.make("acquire").run, floats)
    with refused("MODEL_CHANGED"):
        outdated.run(integers)
    outdated.close()
    assert_echoes(busy.make("acquire").run, floats)


def test_a_pool_replaces_the_leases_that_a_stop_took(client, daemon):
    model = client.model("slow")
    pool = model.make("pool", size=2)
    daemon.end(signal.SIGTERM)
    time.sleep(0.5)  # A call made before the client has noticed may rightly fail.
    daemon.start()
    assert_echoes(model.infer, four(1))
    assert_echoes(pool.make("acquire").run, four(2))


def test_a_request_that_times_out_while_it_is_planned_has_not_run(client, daemon):
    model = client.model("slow")
    with stopped(daemon), refused("TIMEOUT", outcome="NOT_RUN"):
        model.infer(four(1), timeout_ms=50)


def test_a_stream_waits_for_the_daemon_after_a_stop(client, daemon, triton):
    triton.load("repeat")
    model, slow, inputs = client.model("repeat"), client.model("slow"), {"COUNT": ints(2)}
    assert len(list(model.make("stream", inputs=inputs).parts())) == 2
    end(daemon, signal.SIGTERM, slow)
    stream = Handle(client.driver, "late")
    opening = model.start("stream", inputs=inputs, **{"as": stream.name})
    daemon.start()
    opening.reply()
    assert len(list(stream.parts())) == 2


def test_a_request_waits_for_an_abandoned_copy_from_the_gpu(client, daemon, machine):
    lease, sent = lease_on_gpu(client.model(MODEL), 64), noise(64)
    lease.call("write", inputs={"INPUT0": sent})
    with machine.emulation.stalling("cuMemcpyDtoH", daemon.pid) as wait_for_stall:
        abandoned = lease.start("run")
        wait_for_stall()
        abandoned.give_up()
        with refused("TIMEOUT", outcome="NOT_RUN"):
            lease.run(timeout_ms=300)
    assert same(lease.run()["OUTPUT0"], sent)


def test_a_lease_that_is_lost_after_its_run_says_which_request_ran(client, daemon, machine):
    lease = lease_on_gpu(client.model(MODEL), 64)
    fault = Status.ECC_UNCORRECTABLE
    with machine.emulation.failing("cuMemcpyDtoH", daemon.pid, fault, sticky=True):
        with refused("LEASE_LOST", outcome="UNKNOWN"):
            lease.run({"INPUT0": noise(64)})
    with refused("LEASE_LOST", outcome="NOT_RUN"):
        lease.run()
