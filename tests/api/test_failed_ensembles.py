"""Before 2.66, Triton reports an ensemble's failure while other steps have yet to read inputs."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from api.client import MIB, refused
from api.namespaces import with_own_pids
from api.routes import both_ports, lane_only
from api.tensors import assert_same
from dropin.app import App, fails
from dropin.memory import Files
from neighbours import no_peer_pidfd
from support import wait_until
from support.daemon import replace_triton
from support.repository import MODELS as MODEL_FOLDER
from support.repository import identity_config
from support.triton import triton_is_at_least
from tensorlease.v1 import tensorlease_pb2 as pb

pytestmark = pytest.mark.skipif(triton_is_at_least(2, 66), reason="this Triton waits for each step")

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
# A decoupled model follows the branches.
DECOUPLED = """
    platform: "ensemble"
    input { name: "NUMBER" data_type: TYPE_INT32 dims: [1] }
    input { name: "MATRIX" data_type: TYPE_FP32 dims: [-1, -1] }
    output { name: "INDEX" data_type: TYPE_INT32 dims: [1] }
    ensemble_scheduling {
      step {
        model_name: "branches" model_version: -1
        input_map { key: "NUMBER" value: "NUMBER" } input_map { key: "MATRIX" value: "MATRIX" }
        output_map { key: "SAME_NUMBER" value: "n" } output_map { key: "SAME_MATRIX" value: "m" }
      }
      step {
        model_name: "repeat_matrix" model_version: -1
        input_map { key: "COUNT" value: "n" } input_map { key: "MATRIX" value: "m" }
        output_map { key: "INDEX" value: "INDEX" }
      }
    }
"""
# It waits for a batch for longer than its requests may.
IMPATIENT = """
    dynamic_batching {
      preferred_batch_size: [2] max_queue_delay_microseconds: 10000000
      default_queue_policy { default_timeout_microseconds: 1000 }
    }
"""


def config_of(model):
    return (MODEL_FOLDER / model / "config.pbtxt").read_text()


CROWDED = {
    "impatient": identity_config("INT32", (1,), max_batch_size=2) + IMPATIENT,
    "crowded": config_of("branches")
    .replace("dims: [1]", "dims: [-1, 1]")
    .replace('"moody"', '"impatient"'),
}
STREAMING = {
    "repeat_matrix": config_of("repeat")
    + 'input { name: "MATRIX" data_type: TYPE_FP32 dims: [-1, -1] }',
    "decoupled": DECOUPLED,
}


@pytest.fixture
def triton(make_triton):
    """What stays registered would outlast the test."""
    return make_triton(["echo", "branches"])


@pytest.fixture
def sees_processes():
    return True


@pytest.fixture
def daemon(make_daemon, triton, http, daemon_config, sees_processes):
    wrapper = []
    if not sees_processes:
        wrapper = [*with_own_pids("--mount-proc"), sys.executable, no_peer_pidfd.__file__]
    daemon = make_daemon(triton, http=http, config=daemon_config, wrapper=wrapper)
    if not sees_processes:
        # unshare does not pass signals on.
        def signal_child(number):
            os.kill(int(Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text()), number)

        daemon.send_signal = signal_child
    yield daemon
    # With a new Triton nothing is left to keep, and the daemon must stop without a trace.
    replace_triton(triton, [daemon])


@pytest.fixture
def more_models():
    """The configurations of further models, by name."""
    return {}


@pytest.fixture
def queued(triton, connect, daemon, more_models):
    """Keeps `matrix` busy. Calling the result lets it work through its queue."""
    # Loading an ensemble reloads its steps, so a later load would put an idle `matrix` in place.
    for name, config in more_models.items():
        triton.add_model(name, config)
    gate = triton.gate("matrix")
    connect(daemon).start_infer("matrix", {"INPUT0": MATRIX[:1]})
    gate.wait_for_arrival()

    def work_through():
        assert gate.arrivals == 1, "the step did not wait in the queue"
        gate.open()
        wait_until(lambda: gate.arrivals == 2 or not triton.running, "the queued step to run")
        assert triton.running, "Triton has crashed"

    return work_through


def fail_a_branch(client, lease, model="branches"):
    with refused("MODEL_FAILED", "-1 is negative"):
        client.infer(model, [lease.put("NUMBER", [-1]), lease.put("MATRIX", MATRIX, 64)])


@both_ports
@pytest.mark.parametrize("model", ["branches", "nested"])
@pytest.mark.parametrize("more_models", [{"nested": NESTED}], ids=["ensembles"])
def test_releasing_the_lease_frees_its_memory_and_the_queued_step_still_runs(
    client, daemon, queued, model
):
    lease = client.lease(5 * MIB)
    fail_a_branch(client, lease, model)
    with lease.path.open("rb") as file:
        client.release(lease)
        wait_until(lambda: not daemon.status().get("leases"), "the lease to go")
        wait_until(lambda: os.fstat(file.fileno()).st_blocks == 0, "the pages to go")
        assert not daemon.files()
        assert len(daemon.registrations()) == 1
        queued()
        # This one runs after the queued step, which has taken pages by reading.
        client.infer("matrix", {"INPUT0": MATRIX[:1]})
        wait_until(lambda: os.fstat(file.fileno()).st_blocks == 0, "the pages to go again")


@lane_only
def test_a_client_that_has_closed_its_session_can_still_read_what_it_maps(client, daemon, queued):
    lease = client.lease(5 * MIB)
    fail_a_branch(client, lease)
    end_session(client, daemon)
    assert_intact(lease)
    client.release(lease)
    wait_until(lambda: not daemon.files())
    queued()


def end_session(client, daemon):
    client.events.cancel()
    wait_until(lambda: daemon.status()["leases"][0]["registration"] == "absent")


def assert_intact(lease):
    assert lease.memory[64 : 64 + MATRIX.nbytes] == MATRIX.tobytes()


@lane_only
def test_its_lease_goes_once_triton_has_restarted(client, daemon, triton):
    lease = client.lease(5 * MIB)
    fail_a_branch(client, lease)
    end_session(client, daemon)
    triton.models = []
    triton.restart()
    daemon.wait_until_empty()
    assert_intact(lease)


@lane_only
@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "100ms"}])
def test_its_lease_is_handed_over_and_its_pages_go_when_it_is_released(
    client, connect, daemon, queued
):
    lease = client.lease(5 * MIB)
    fail_a_branch(client, lease)
    end_session(client, daemon)
    with lease.path.open("rb") as file:
        daemon.restart(signal.SIGUSR2)
        assert_intact(lease)
        connect(daemon, session=False).call("Release", session=client.token, lease_id=lease.id)
        wait_until(lambda: os.fstat(file.fileno()).st_blocks == 0, "the pages to go")
    wait_until(lambda: not daemon.status().get("leases"), "the lease to go")
    queued()


@lane_only
def test_the_pages_of_a_lease_that_was_revoked_go_when_it_is_released(client, daemon):
    lease = client.lease(5 * MIB)
    fail_a_branch(client, lease)
    client.call("Revoke", lease_id=lease.id)
    wait_until(lambda: daemon.status()["leases"][0]["registration"] == "absent")
    with lease.path.open("rb") as file:
        client.release(lease)
        wait_until(lambda: os.fstat(file.fileno()).st_blocks == 0, "the pages to go")


@lane_only
@pytest.mark.parametrize("sees_processes", [False])
@pytest.mark.parametrize("daemon_config", [{"resume_grace": "100ms"}])
@pytest.mark.parametrize("ending", ["its stream closes", "it is not resumed"])
def test_a_client_whose_exit_is_only_presumed_is_refunded_and_keeps_its_bytes(
    client, daemon, ending
):
    lease = client.lease(5 * MIB)
    fail_a_branch(client, lease)
    if ending == "its stream closes":
        client.events.cancel()
    else:
        daemon.restart(signal.SIGUSR2)
    wait_until(lambda: not daemon.status().get("sessions"), "the session to go")
    assert not daemon.files()
    assert len(daemon.registrations()) == 1
    assert_intact(lease)


@both_ports
@pytest.mark.parametrize("more_models", [CROWDED], ids=["crowded"])
def test_a_timeout_in_a_branchs_queue_is_an_overload_and_the_queued_step_still_runs(
    client, daemon, queued
):
    lease = client.lease(5 * MIB)
    with refused("OVERLOADED", "in ensemble 'crowded'", "timeout expired") as error:
        client.infer("crowded", [lease.put("NUMBER", [[1]]), lease.put("MATRIX", MATRIX, 64)])
    assert (error.outcome, error.settled) == (pb.OUTCOME_UNKNOWN, True)
    registered = daemon.registrations()
    client.release(lease)
    wait_until(lambda: not daemon.files())
    assert daemon.registrations() == registered
    queued()


@lane_only
def test_a_stream_that_is_cancelled_meanwhile_does_not_unregister_the_region(
    client, daemon, triton, queued
):
    triton.load("repeat")
    lease = client.lease(5 * MIB)
    registered = daemon.registrations()
    stream = client.stream("repeat", [lease.put("COUNT", [-1], 32)])
    next(stream)
    with triton.gate("moody") as gate:
        inputs = [lease.put("NUMBER", [-1]), lease.put("MATRIX", MATRIX, 64)]
        call = client.start_infer("branches", inputs)
        gate.wait_for_arrival()
        stream.cancel()
        wait_until(lambda: client.session_status().in_flight == 1, "the stream to settle")
    with refused("MODEL_FAILED"):
        call.result()
    client.assert_works()
    assert set(registered) <= set(daemon.registrations())
    queued()


@lane_only
@pytest.mark.parametrize("more_models", [STREAMING], ids=["decoupled"])
def test_a_program_for_triton_may_unregister_after_a_stream_has_failed(daemon, queued):
    files = Files()
    app = App(daemon.target, files)
    try:
        region, stream = app.region(size=5 * MIB), app.stream()
        stream.send("decoupled", [region.put("NUMBER", [-1]), region.put("MATRIX", MATRIX, 64)])
        (error,) = stream.finish()
        assert "in ensemble 'decoupled'" in str(error)
        app.unregister()
        assert len(daemon.registrations()) == 1
        queued()
    finally:
        app.close()
        files.clear()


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
