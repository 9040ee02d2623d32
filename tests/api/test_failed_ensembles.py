"""Triton 2.51 reports an ensemble's failure while its other steps still wait to read the inputs."""

import os
import signal

import numpy as np
import pytest

from api.client import MIB, refused
from api.routes import both_ports, lane_only
from api.tensors import assert_same
from dropin.app import App, fails
from dropin.memory import Files
from support import wait_until

MATRIX = np.ones((1024, 1024), np.float32)
# One step, which is an ensemble with branches.
NESTED = """
    platform: "ensemble"
    input { name: "NUMBER" data_type: TYPE_INT32 dims: [1] }
    input { name: "MATRIX" data_type: TYPE_FP32 dims: [-1, -1] }
    output { name: "SAME_NUMBER" data_type: TYPE_INT32 dims: [1] }
    output { name: "SAME_MATRIX" data_type: TYPE_FP32 dims: [-1, -1] }
    ensemble_scheduling { step {
      model_name: "branches" model_version: -1
      input_map { key: "NUMBER" value: "NUMBER" } input_map { key: "MATRIX" value: "MATRIX" }
      output_map { key: "SAME_NUMBER" value: "SAME_NUMBER" }
      output_map { key: "SAME_MATRIX" value: "SAME_MATRIX" }
    } }
"""


@pytest.fixture
def triton(make_triton):
    """What stays registered would outlast the test."""
    return make_triton(["echo", "branches"])


@pytest.fixture
def daemon(make_daemon, triton, http, daemon_config):
    daemon = make_daemon(triton, http=http, config=daemon_config)
    yield daemon
    # With a new Triton nothing is left to keep, and the daemon must stop without a trace.
    assert triton.running
    triton.models = []
    triton.restart()
    wait_until(lambda: triton.registrations(), "the daemon to find the new Triton")


@pytest.fixture
def queued(triton, connect, daemon):
    """Keeps `matrix` busy. Calling the result lets it work through its queue."""
    gate = triton.gate("matrix")
    connect(daemon).start_infer("matrix", {"INPUT0": MATRIX[:1]})
    gate.wait_for_arrival()

    def work_through():
        gate.open()
        wait_until(lambda: gate.arrivals == 2 or not triton.running, "the queued step to run")
        assert triton.running, "Triton has crashed"

    return work_through


def fail_a_branch(client, lease, model="branches"):
    with refused("MODEL_FAILED", "-1 is negative"):
        client.infer(model, [lease.put("NUMBER", [-1]), lease.put("MATRIX", MATRIX, 64)])


@both_ports
@pytest.mark.parametrize("model", ["branches", "nested"])
def test_releasing_the_lease_frees_its_memory_and_the_queued_step_still_runs(
    client, daemon, triton, queued, model
):
    triton.add_model("nested", NESTED)
    lease = client.lease(5 * MIB)
    fail_a_branch(client, lease, model)
    with lease.path.open("rb") as file:
        client.release(lease)
        wait_until(lambda: not daemon.status().get("leases"), "the lease to go")
        assert os.fstat(file.fileno()).st_blocks == 0
    assert not daemon.files()
    assert len(daemon.registrations()) == 1
    queued()


@lane_only
def test_a_client_that_has_closed_its_session_can_still_read_what_it_maps(client, daemon, queued):
    lease = client.lease(5 * MIB)
    fail_a_branch(client, lease)
    client.events.cancel()
    wait_until(lambda: daemon.status()["leases"][0]["registration"] == "absent")
    assert lease.memory[64 : 64 + MATRIX.nbytes] == MATRIX.tobytes()
    client.release(lease)
    wait_until(lambda: not daemon.files())
    queued()


@lane_only
@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "100ms"}])
@pytest.mark.parametrize("ending", [signal.SIGUSR2, signal.SIGTERM], ids=lambda it: it.name)
def test_the_next_daemon_leaves_the_region_registered_too(client, connect, daemon, queued, ending):
    lease = client.lease(5 * MIB)
    fail_a_branch(client, lease)
    registered = daemon.registrations()
    daemon.restart(ending)
    if ending == signal.SIGUSR2:
        client = connect(daemon, session=False).resume(client)
        client.assert_works(lease)
        client.release(lease)
    other = connect(daemon)
    other.assert_works()
    other.close()
    wait_until(lambda: not daemon.files())
    wait_until(lambda: daemon.registrations() == registered)
    queued()


@lane_only
def test_a_program_for_triton_may_unregister_its_own_region(daemon, queued):
    files = Files()
    app = App(daemon.target, files)
    try:
        region = app.region(size=5 * MIB)
        with fails("INTERNAL", "-1 is negative"):
            app.infer("branches", [region.put("NUMBER", [-1]), region.put("MATRIX", MATRIX, 64)])
        app.unregister()
        queued()
        app.assert_works(app.register("again", region.file))
        app.unregister()
    finally:
        app.close()
        files.clear()


@lane_only
def test_an_ensemble_whose_steps_follow_each_other_leaves_nothing(client, daemon, triton):
    triton.load("ensemble")
    lease, row = client.lease(), np.ones((1, 16), np.int32)
    inputs = [lease.put("INPUT0", row), lease.put("INPUT1", row, 64)]
    with refused("MODEL_FAILED"):
        client.infer("ensemble", inputs, parameters={"fail": "on purpose"})
    assert_same(client.infer("ensemble", inputs)["OUTPUT0"], 2 * row)
    client.close()
    daemon.wait_until_empty()
