"""Connecting, closing, and the calls that are not inference."""

import concurrent.futures
import gc
import json
import os
import threading

import numpy as np

import tensorlease
from python_client.helpers import four, refused, run_python, session_of, step
from support import DEADLINE
from support.repository import identity_config
from tensorlease.v1 import tensorlease_pb2 as pb


def test_the_socket_is_found_by_argument_and_then_environment(daemon, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORLEASE_SOCKET", str(tmp_path / "none"))
    for socket in (daemon.socket, daemon.target, daemon.directory / "tensorlease.sock"):
        with tensorlease.connect(socket, name="cam é") as client:
            assert (session_of(client).name, session_of(client).pid) == ("cam é", os.getpid())
    with refused("DAEMON_UNAVAILABLE", str(tmp_path / "none"), "tensorlease serve"):
        tensorlease.connect()

    monkeypatch.chdir(daemon.directory)
    monkeypatch.setenv("TENSORLEASE_SOCKET", "tensorlease.sock")
    with tensorlease.connect() as client:
        monkeypatch.chdir(tmp_path)
        assert client.ready()


def test_a_client_can_wait_for_the_daemon_triton_and_a_model(make_daemon, make_triton):
    triton = make_triton(start=False)
    daemon = make_daemon(triton, start=False)
    with refused("DAEMON_UNAVAILABLE"):
        tensorlease.connect(daemon.socket, wait=0.05)

    def infer():
        with tensorlease.connect(daemon.socket, wait=DEADLINE) as client:
            return client.model("echo", wait=DEADLINE).infer(step(7))["OUTPUT0"].item()

    with concurrent.futures.ThreadPoolExecutor() as threads:
        patient = threads.submit(infer)
        daemon.start()
        with refused("UPSTREAM_UNAVAILABLE"):
            tensorlease.connect(daemon.socket, wait=0.05)
        with tensorlease.connect(daemon.socket) as client:
            assert not client.ready()
            triton.start()
            assert client.ready(wait=DEADLINE)
            assert not client.ready("echo")
            with refused("MODEL_UNAVAILABLE", "echo"):
                client.model("echo", wait=0.05)
        triton.load("echo")
        assert patient.result() == 7


def test_closing_fails_calls_in_flight_and_gives_everything_back(client, daemon, model, triton):
    slow, gate = model("slow"), triton.gate()
    io = slow.lease()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        blocking = threads.submit(slow.infer, four(1), parameters=gate.parameters)
        future = io.submit(parameters=gate.parameters)
        gate.wait_for_arrival(2)
        client.close()
        for call in (blocking, future):
            assert call.exception(DEADLINE).outcome == "UNKNOWN"
    for use in (io.infer, client.ready, slow.lease):
        with refused("SESSION_UNKNOWN", "closed"):
            use()
    io.release()
    client.close()
    gate.open()
    daemon.wait_until_empty()


def test_a_dropped_client_lasts_as_long_as_what_came_from_it(daemon, triton, wait_until):
    def resources():
        threads = [each for each in threading.enumerate() if each.name == "tensorlease"]
        return len(threads), len(os.listdir("/proc/self/fd"))

    triton.load("slow")
    gc.collect()
    before = resources()
    io = tensorlease.connect(daemon.socket).model("slow").lease()
    future = io.submit(four(1))
    del io
    assert future.result(DEADLINE)["OUTPUT0"].tolist() == [1] * 4
    daemon.wait_until_empty()
    assert future.result()["OUTPUT0"].tolist() == [1] * 4
    wait_until(lambda: all(map(int.__le__, resources(), before)), "its thread and sockets to go")


def test_a_model_describes_itself(client, model):
    batching = model("simple_batch")
    info = batching.describe()
    assert (info.max_batch_size, info.decoupled, info.stateful) == (8, False, False)
    spec = info.inputs["INPUT1"]
    assert (spec.datatype, spec.dtype, spec.shape) == ("INT32", np.int32, (-1, 16))
    assert list(info.outputs) == ["OUTPUT0", "OUTPUT1"]
    assert batching.config()["max_batch_size"] == 8
    with refused("MODEL_UNAVAILABLE", "no_such"):
        client.model("no_such")


def test_models_are_loaded_counted_and_unloaded(client, triton, wait_until):
    def is_ready():
        return any(each.ready for each in client.models() if each.name == "python_managed")

    triton.repository.write("python_managed", identity_config("INT32", [2], python=True))
    assert not is_ready()
    client.load_model("python_managed")
    assert is_ready()
    managed = client.model("python_managed")
    managed.infer({"INPUT0": [1, 2]})
    wait_until(lambda: client.statistics("python_managed")[0]["inference_count"] == 1)

    config = managed.config()
    config["input"][0]["dims"] = config["output"][0]["dims"] = [3]
    for override in (config, json.dumps(config)):
        client.load_model("python_managed", override)
        assert managed.lease()["INPUT0"].shape == (3,)

    client.unload_model("python_managed")
    wait_until(lambda: not is_ready(), "the model to be unloaded")
    with refused("MODEL_UNAVAILABLE"):
        managed.infer({"INPUT0": [1, 2, 3]})


def test_trace_settings_are_read_set_and_cleared(client, triton):
    triton.load("echo")
    rate = client.trace_settings()["trace_rate"]
    assert client.update_trace_settings({"trace_rate": 7}, "echo")["trace_rate"] == ["7"]
    assert client.trace_settings("echo")["trace_rate"] == ["7"]
    assert client.update_trace_settings({"trace_rate": None}, "echo")["trace_rate"] == rate


def test_the_reasons_are_those_of_the_protocol():
    assert [f"REASON_{reason}" for reason in tensorlease.Reason] == pb.Reason.keys()


def test_a_program_may_just_exit_and_never_imports_grpc(daemon, triton):
    triton.load("slow")
    script = """if True:
        import sys, tensorlease, tensorlease.aio
        io = tensorlease.connect().model("slow").lease()
        view, future = io["INPUT0"], io.submit()
        print("grpc" in sys.modules)
    """
    assert run_python(daemon, "-X", "dev", "-c", script) == ["False"]
    daemon.wait_until_empty()
