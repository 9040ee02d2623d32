"""Requests that look harmless, but would kill Triton or the daemon, or cross between clients."""

import signal
from pathlib import Path

import numpy as np
import pytest

from api.client import MIB, refused
from api.routes import lane_only
from api.tensors import strings
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

pytestmark = lane_only
MODELS = ["identity_bytes", "identity_fp32", "versions", "running_sums", "repeat"]
TOP_CLASS = [pb.RequestedOutput(name="OUTPUT0", classification=1)]
ENSEMBLE_OF_SUMS = """
platform: "ensemble"
max_batch_size: 0
input { name: "INPUT0" data_type: TYPE_INT32 dims: 1 }
output { name: "OUTPUT0" data_type: TYPE_INT32 dims: 1 }
ensemble_scheduling { step {
  model_name: "running_sums" model_version: -1
  input_map { key: "INPUT0" value: "INPUT0" }
  output_map { key: "OUTPUT0" value: "OUTPUT0" }
} }
"""


def peak_resident_bytes(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def step(client, model, value, **fields):
    return client.infer(model, {"INPUT0": [value]}, sequence={"id": 7}, **fields)["OUTPUT0"].item()


def test_strings_have_no_top_classes(client):
    with refused("TENSOR_MISMATCH", "OUTPUT0", "BYTES"):
        client.infer("identity_bytes", {"INPUT0": strings(b"ab")}, TOP_CLASS)
    client.assert_works()


def test_an_empty_output_has_no_classes(client):
    result = client.infer("identity_fp32", {"INPUT0": np.zeros(0, np.float32)}, TOP_CLASS)
    assert result["OUTPUT0"].size == 0
    client.assert_works()


def test_an_ensembles_sequence_cannot_be_reached_through_its_step(client, other, triton):
    ensemble = triton.add_model("ensemble_of_sums", ENSEMBLE_OF_SUMS)
    triton.load(ensemble)
    assert step(client, ensemble, 1, sequence_start=True) == 1
    assert step(other, "running_sums", 1000, sequence_start=True) == 1000
    assert step(client, ensemble, 1, sequence_end=True) == 2


def test_a_sequence_keeps_to_the_version_of_its_start(client):
    fields = {"inputs": {"INPUT0": [5]}, "sequence": {"id": 7}}
    client.infer("versions", version="1", sequence_start=True, **fields)
    assert client.infer("versions", **fields).response.version == "1"
    with refused("INVALID_REQUEST", "version 1"):
        client.infer("versions", version="2", **fields)


def test_a_large_last_step_is_ended_with_few_zeros(client, other, daemon):
    size = 200 * MIB
    lease = other.lease(2 * size)
    tensor = pb.Tensor(name="INPUT0", shape=[size // 4], slice=lease.slice(0, size))
    room = lease.room("OUTPUT0", size)
    other.start_infer("echo", [tensor], [room], sequence={"id": 7}, sequence_start=True).result()
    sent, peak = client.sent_upstream(), peak_resident_bytes(daemon)

    other.call("EndSequence", model="echo", sequence={"id": 7})

    assert client.sent_upstream() == sent + 1
    assert peak_resident_bytes(daemon) - peak < size / 2


def test_a_step_expires_in_its_sequences_line(client, gate):
    fields = {"inputs": {"INPUT0": [1]}, "sequence": {"id": 7}}
    first = client.hold(gate, "running_sums", sequence_start=True, **fields)
    with refused("OVERLOADED") as error:
        client.infer("running_sums", queue_timeout_us=1000, **fields)
    assert error.outcome == pb.OUTCOME_NOT_RUN
    gate.open()
    client.finish(first)


def test_requests_that_wait_for_a_fence_leave_the_model_to_others(client, other, gate):
    lease = client.lease()
    stream = client.stream("repeat", [lease.put("COUNT", [1], 2048)], parameters=gate.parameters)
    gate.wait_for_arrival()
    stream.cancel()
    wait_until(lambda: client.lease_status(lease).registration == "fencing", "the fence")
    waiting = [client.submit("echo", **lease.io(value, value * 128)) for value in range(16)]

    other.assert_works()

    gate.open()
    for value, call in enumerate(waiting):
        assert client.finish(call)["OUTPUT0"].tolist() == [value] * 4


@pytest.mark.parametrize("daemon_config", [{"shutdown_timeout": "10ms"}])
def test_stopping_in_the_middle_of_a_fence_is_clean(client, daemon, gate):
    client.stream("repeat", [client.lease().put("COUNT", [1])], parameters=gate.parameters)
    gate.wait_for_arrival()
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait() == 0


def test_waiting_for_a_hung_triton_ends(make_triton, make_daemon, connect):
    hung = make_triton()
    client = connect(make_daemon(hung))
    hung.send_signal(signal.SIGSTOP)
    try:
        assert not client.call("Ready", wait_us=1000).ready
    finally:
        hung.send_signal(signal.SIGCONT)
