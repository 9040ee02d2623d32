"""A client that floods or never reads costs bounded memory, and the others are served."""

import contextlib
import itertools

import grpc
import numpy as np
import pytest

from api.client import KIB, MIB, find, refused
from api.routes import grpc_only
from neighbours.http2 import GOAWAY, MAX_CONCURRENT_STREAMS, DeafConnection
from support import DEADLINE, wait_until
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.tensorlease_pb2_grpc import TensorLeaseServiceStub

MODELS = ["matrix", "slow"]
# The 256 MiB that a connection may tie up, and as much again for copies on their way.
MOST_GROWTH = 512 * MIB


@pytest.fixture
def daemon_config():
    return {"models": {"matrix": {"max_in_flight": 1}}}


@grpc_only
def test_responses_that_a_grpc_client_never_reads_do_not_pile_up(client, other, daemon):
    read = pb.ReadRequest(session=client.token, slice=client.lease(8 * MIB).slice())
    before = daemon.peak_bytes()
    with contextlib.closing(DeafConnection(daemon.socket)) as deaf:
        streams = {deaf.start("Read", read) for _ in range(128)}
        while deaf.answered != streams:
            deaf.receive()
        other.assert_works()
        assert daemon.peak_bytes() - before < MOST_GROWTH
        assert 64 < len(deaf.refused) < 128
    client.assert_works()


def test_large_requests_do_not_pile_up_behind_a_stuck_model(client, other, daemon, triton):
    gate = triton.gate("matrix")
    request = client.request("matrix", {"INPUT0": np.zeros((2048, 1024), np.float32)})
    before = daemon.peak_bytes()

    def in_flight():
        return find(other.status().sessions, client.opened.session_id).in_flight

    for count in range(1, 33):
        client.wire.start("Infer", request)
        wait_until(lambda count=count: in_flight() == count)
    with refused("LIMIT_EXCEEDED", "256 MiB") as error:
        client.wire.start("Infer", request).result()
    assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
    other.assert_works()
    assert daemon.peak_bytes() - before < MOST_GROWTH

    client.close()
    wait_until(lambda: in_flight() == 1)
    gate.open()


@grpc_only
@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_full_grpc_connection_is_slowed_and_every_call_is_answered(
    client, other, triton, compression
):
    gate = triton.gate("matrix")
    inputs = {"INPUT0": np.zeros((2048, 1024), np.float32)}
    infer = TensorLeaseServiceStub(client.wire.channel).Infer
    request = client.request("matrix", inputs)
    client.requests_bound_to_grpc = 48

    def start(count):
        return [
            infer.future(request, timeout=DEADLINE, compression=compression) for _ in range(count)
        ]

    def in_flight():
        return find(other.status().sessions, client.opened.session_id).in_flight

    calls = start(32)
    wait_until(lambda: in_flight() == 32)
    # Calls that wait are refused unless another ends within 5 s, and each takes long to send.
    calls += start(2)
    other.assert_works()
    assert in_flight() == 32
    gate.open()
    calls += start(14)
    assert [call.result().model for call in calls] == ["matrix"] * 48


@grpc_only
def test_a_full_grpc_connection_gets_no_window_and_can_still_cancel(client, daemon):
    read = pb.ReadRequest(session=client.token, slice=client.lease(8 * MIB).slice())
    target = {"session": client.token, "lease_id": client.lease(32 * MIB).id}
    offsets = itertools.count(0, 16 * KIB)
    with contextlib.closing(DeafConnection(daemon.socket)) as deaf:
        reads = [deaf.start("Read", read) for _ in range(32)]
        writes = set()
        while (room := deaf.room_on_connection()) >= 16 * KIB:
            for _ in range(room // (16 * KIB)):
                write = pb.WriteRequest(**target, offset=next(offsets), data=bytes(15 * KIB))
                writes.add(deaf.start("Write", write))
            assert len(writes) * 15 * KIB <= 16 * MIB
        assert not writes & deaf.answered

        for stream in reads:
            deaf.cancel(stream)
        while not writes <= deaf.answered:
            deaf.receive()
        assert not deaf.refused
        assert deaf.room_on_connection() > MIB


def test_a_flood_of_small_requests_is_shed_and_every_one_is_answered(make_daemon, connect, gate):
    daemon = make_daemon(config={"limits": {"per_session": {"requests": 8}}})
    flooder, other = connect(daemon), connect(daemon)
    request = flooder.request("slow", {"INPUT0": [1] * 4}, parameters=gate.parameters)
    taken = [flooder.wire.start("Infer", request) for _ in range(8)]
    wait_until(lambda: flooder.session_status().in_flight == 8)
    before = daemon.peak_bytes()

    for _ in range(4):
        flood = [flooder.wire.start("Infer", request) for _ in range(500)]
        other.assert_works()
        for call in flood:
            with refused("QUOTA_EXCEEDED"):
                call.result()
    assert daemon.peak_bytes() - before < 64 * MIB
    gate.open()
    assert [call.result().model for call in taken] == ["slow"] * 8


@grpc_only
def test_a_grpc_connection_has_at_most_32768_calls_open(other, daemon):
    with contextlib.closing(DeafConnection(daemon.socket)) as deaf:
        assert deaf.settings[MAX_CONCURRENT_STREAMS] == 32768
        for _ in range(32768):
            deaf.open("Ready")
        other.assert_works()
        assert not deaf.refused

        # The daemon hangs up on seeing the headers, so writing a message could fail.
        deaf.open("Ready")
        while deaf.receive() != (GOAWAY, 0):
            pass
    other.assert_works()


@grpc_only
def test_half_sent_requests_cost_no_one_else_their_session(other, daemon):
    lease = other.lease()
    before = daemon.peak_bytes()
    with contextlib.closing(DeafConnection(daemon.socket)) as deaf:
        # The daemon is free to stop reading.
        deaf.socket.settimeout(2)
        with contextlib.suppress(TimeoutError):
            for _ in range(20):
                deaf.start_and_never_finish("Infer", 60 * MIB)
        other.assert_works(lease)
        assert daemon.peak_bytes() - before < 128 * MIB
    other.assert_works(lease)
