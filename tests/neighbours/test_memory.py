"""However much a client asks for, the daemon's memory stays within its stated bounds.

Each daemon here also runs under a limit, beyond which an allocation would kill it.
"""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from api.client import KIB, MIB
from api.routes import both_ports, grpc_only, lane_only
from api.tensors import describe
from neighbours.http2 import DeafConnection
from support import DEADLINE, wait_until
from support.repository import identity_config
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["detector", "matrix", "repeat", "identity_uint8"]
PER_CONNECTION = 256 * MIB
# Threads' stacks count towards it, though they are mostly untouched.
DATA_LIMIT = 1536 * MIB
ANSWER = np.ones((900, 256), np.float32)


@pytest.fixture
def daemon(make_daemon, http):
    return make_daemon(http=http, wrapper=["prlimit", f"--data={DATA_LIMIT}"])


@pytest.fixture
def growth(daemon):
    before = daemon.peak_bytes()
    return lambda: daemon.peak_bytes() - before


def wait_until_paced(observer):
    """Waits until replies have piled up, and a request of another client has gone past them."""
    counts = [0]

    def has_stopped():
        observer.infer("matrix", {"INPUT0": ANSWER[:1]})
        counts.append(observer.sent_upstream())
        return counts[-1] > 100 and counts[-1] == counts[-2] + 1

    wait_until(has_stopped, "the daemon to hold requests back")


@both_ports
def test_a_client_that_stops_reading_large_answers_is_slowed(client, other, triton, growth):
    request = client.request("matrix", [client.lease(MIB).put("INPUT0", ANSWER)])
    client.wire.start("Infer", request).result()
    gate = triton.gate("matrix")
    calls = [client.wire.start("Infer", request) for _ in range(4000)]
    wait_until(lambda: max(it.in_flight for it in other.status().sessions) == len(calls))
    gate.open()
    wait_until_paced(other)

    for call in calls[:1500]:
        assert len(call.result().outputs[0].data) == ANSWER.nbytes
    assert growth() < PER_CONNECTION


@lane_only
@pytest.mark.parametrize("leaves", [False, True])
def test_so_is_one_whose_first_requests_do_not_show_the_size(client, other, triton, growth, leaves):
    count, boxes = 800, ANSWER.nbytes // 20
    gate = triton.gate("detector")
    request = client.request("detector", {"COUNT": [boxes]})
    client.requests_bound_to_grpc += count  # Only there can a reply be left with Triton.
    calls = [client.wire.start("Infer", request) for _ in range(count)]
    wait_until(lambda: other.sent_upstream() == count, "Triton to have every request")
    gate.open()
    wait_until(lambda: len(triton.journal("detector")) == count, "the model to have run")
    # Replies that wait in Triton do not make the model look busy.
    other.infer("detector", {"COUNT": [1]}, queue_timeout_us=round(DEADLINE * 1e6))

    if leaves:
        client.close()
    else:
        assert {call.result().outputs[0].shape[0] for call in calls} == {boxes}
    wait_until(lambda: not any(it.in_flight for it in other.status().sessions))
    assert growth() < PER_CONNECTION


@lane_only
@pytest.mark.parametrize("split", [False, True])
def test_so_is_one_whose_replies_have_many_rows(client, other, triton, growth, split):
    name = f"many_rows_{split}"
    triton.add_model(
        name, identity_config("UINT8", [-1 if split else MIB], max_batch_size=8 if split else 16)
    )
    rows = np.zeros((16, MIB), np.uint8)
    lease = client.lease(rows.nbytes)
    if not split:
        client.infer(name, [lease.put("INPUT0", rows[:1])])
    request = client.request(name, [lease.put("INPUT0", rows)], split=split, inline_limit=2**40)
    calls = [client.wire.start("Infer", request) for _ in range(60)]
    wait_until(lambda: other.sent_upstream() > 8)
    other.infer("matrix", {"INPUT0": ANSWER})

    assert other.sent_upstream() < 40
    assert all(len(call.result().outputs[0].data) == rows.nbytes for call in calls)
    assert growth() < 2 * PER_CONNECTION


@grpc_only
def test_so_is_one_that_calls_over_grpc(client, other, daemon, triton, growth):
    gate = triton.gate("matrix")
    request = client.request("matrix", [client.lease(MIB).put("INPUT0", ANSWER)])
    client.requests_bound_to_grpc += 1500
    with contextlib.closing(DeafConnection(daemon.socket)) as deaf:
        for _ in range(1500):
            deaf.start("Infer", request)
        wait_until(lambda: client.session_status().in_flight == 1500)
        gate.open()
        wait_until_paced(other)
        assert growth() < PER_CONNECTION
        assert not deaf.refused


@lane_only
def test_so_is_one_with_many_streams(client, other, triton, growth):
    inputs = {"COUNT": [1], "SIZE": [900 * KIB]}
    assert len(list(client.stream("repeat", inputs))) == 1
    request = pb.InferStreamRequest(request=client.request("repeat", inputs))
    gate = triton.gate("repeat")
    streams = [client.wire.start("InferStream", request) for _ in range(1500)]
    wait_until(lambda: max(it.in_flight for it in other.status().sessions) == len(streams))
    gate.open()
    wait_until(lambda: sum(it["event"] == "finished" for it in triton.journal("repeat")) > 150)
    wait_until_paced(other)

    begun = sum(it["event"] == "request" for it in triton.journal("repeat"))
    assert begun * 900 * KIB < 2 * PER_CONNECTION
    assert [len(list(stream)) for stream in streams] == [1] * len(streams)
    assert growth() < 2 * PER_CONNECTION


@lane_only
def test_so_is_one_that_stops_in_the_middle_of_its_streams(client, other, daemon, triton, growth):
    count, size = 96, 8 * MIB
    inputs = {"COUNT": [2], "SIZE": [size]}
    assert len(list(client.stream("repeat", inputs))) == 2
    first_gate, second_gate = triton.gate("repeat"), triton.gate()
    parameters = {"second_gate": str(second_gate.path)}
    streams = [client.stream("repeat", inputs, parameters=parameters) for _ in range(count)]
    wait_until(lambda: client.session_status().in_flight == count)
    first_gate.open()
    for stream in streams:
        next(stream)
    second_gate.open()
    wait_until(lambda: sum(it["event"] == "finished" for it in triton.journal("repeat")) > count)
    wait_until(lambda: daemon.resident_bytes() > PER_CONNECTION / 2, "replies to pile up")
    other.infer("matrix", {"INPUT0": ANSWER})

    assert [len(list(stream)) for stream in streams] == [1] * count
    assert growth() < 2 * PER_CONNECTION


@both_ports
def test_a_large_output_of_open_size_is_in_memory_once(client, growth):
    size = 600 * MIB
    lease = client.lease(size)
    lease.memory[-4:] = b"last"
    tensor = describe("INPUT0", np.zeros(1, np.uint8), slice=lease.slice())
    tensor.shape[:] = [size]

    response = client.start_infer("identity_uint8", [tensor]).result()

    assert client.map(response.leases[0]).memory[size - 4 : size] == b"last"
    assert growth() < 1.25 * size


def open_sequences(client, name, shape, count):
    frame = np.zeros((1, *shape), np.uint8)
    lease = client.lease(2 * frame.nbytes)
    tensors = [lease.put("INPUT0", frame)], [lease.room("OUTPUT0", frame.nbytes)]
    for handle in range(count):
        client.start_infer(
            name, *tensors, sequence={"handle": handle}, sequence_start=True
        ).result()


@lane_only
@pytest.mark.parametrize(
    ("shape", "count", "most_growth"),
    [((1080, 1920, 3), 480, 96 * MIB), ((95 * MIB,), 1, 160 * MIB)],
    ids=["many", "large"],
)
def test_a_dead_clients_sequences_are_all_ended_in_little_memory(
    client, connect, daemon, make_daemon, triton, growth, shape, count, most_growth
):
    name = f"frames_{count}"
    batching = f"""sequence_batching {{
        max_sequence_idle_microseconds: 3600000000
        oldest {{ max_candidate_sequences: {count} }} }}"""
    triton.add_model(name, identity_config("UINT8", shape, max_batch_size=1) + batching)
    open_sequences(client, name, shape, count)
    client.close()
    daemon.wait_until_empty()

    assert growth() < most_growth
    # The model has room for this many only if every slot is free.
    leave_open = {"models": {name: {"end_abandoned_sequences": False}}}
    open_sequences(connect(make_daemon(triton, config=leave_open)), name, shape, count)


def loop_seconds(daemon):
    """The processor time of the loop's thread, which a busy host does not stretch."""
    return int(Path(f"/proc/{daemon.pid}/task/{daemon.pid}/schedstat").read_text().split()[0]) / 1e9


def longest_hold(daemon, observer, work):
    """The most that the loop worked while a call of the observer's waited."""
    longest = 0
    with ThreadPoolExecutor() as threads:
        working = threads.submit(work)
        while not working.done():
            before = loop_seconds(daemon)
            observer.call("Ready")
            longest = max(longest, loop_seconds(daemon) - before)
    working.result()
    return longest


@lane_only
@pytest.mark.parametrize("call", ["unary", "stream"])
def test_a_large_inline_request_never_holds_the_loop_for_as_long_as_one_copy(
    make_daemon, connect, call
):
    size = 200_000_000
    daemon = make_daemon(http=True)
    observer = connect(daemon)
    original = bytearray(size)
    started = time.thread_time()
    bytes(original)
    one_copy = time.thread_time() - started

    def echo():
        command = [sys.executable, "-m", "neighbours.large_request", daemon.target, call, str(size)]
        subprocess.run(command, env={"PYTHONPATH": ":".join(sys.path)}, check=True)

    # If the observer is kept off the processor, it sees the work of several turns as one.
    assert any(longest_hold(daemon, observer, echo) < one_copy for _ in range(5))
