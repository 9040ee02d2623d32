"""gRPC's framing, as careless clients and unusual ones use it."""

import contextlib
import gzip

import grpc
import pytest

from api.client import KIB, MIB, SECOND_US, refused
from api.grpc_wire import GrpcCall
from api.routes import grpc_only
from api.wire import SERVICE
from neighbours.http2 import PREFIX, DeafConnection
from support import DEADLINE
from tensorlease.v1 import tensorlease_pb2 as pb

pytestmark = grpc_only

GZIP = [("grpc-encoding", "gzip")]
NEVER = pb.ReadyRequest(model="absent", wait_us=3600 * SECOND_US)


@pytest.fixture
def raw(daemon):
    with contextlib.closing(DeafConnection(daemon.socket)) as connection:
        yield connection


def compressed(payload):
    return PREFIX.pack(1, len(payload)) + payload


@pytest.mark.parametrize(
    ("body", "headers", "reason"),
    [
        pytest.param(b"", [], "INVALID_REQUEST", id="no message"),
        pytest.param(b"\0\0", [], "INVALID_REQUEST", id="half a prefix"),
        pytest.param(PREFIX.pack(0, 9) + b"1", [], "INVALID_REQUEST", id="half a message"),
        pytest.param(compressed(b"1"), [], "INVALID_REQUEST", id="no encoding"),
        pytest.param(compressed(b"1"), [("grpc-encoding", "br")], "INVALID_REQUEST", id="brotli"),
        pytest.param(compressed(gzip.compress(b"")[:-1]), GZIP, "INVALID_REQUEST", id="half gzip"),
        pytest.param(PREFIX.pack(0, 0), [("a", "b" * 1000)] * 17, "LIMIT_EXCEEDED", id="headers"),
    ],
)
def test_a_malformed_call_fails_alone(raw, body, headers, reason):
    assert raw.reason_for(raw.start_raw("Ready", body, headers=headers)) == f"REASON_{reason}"
    assert raw.reason_for(raw.start("Teleport", NEVER)) == "REASON_METHOD_UNKNOWN"


def test_a_message_that_is_too_large_is_refused_before_it_has_come(raw):
    stream = raw.start_raw("Infer", PREFIX.pack(0, 64 * MIB + 1), end=False)
    assert raw.reason_for(stream) == "REASON_LIMIT_EXCEEDED"


def test_a_deadline_ends_a_call_whose_client_does_not(raw):
    message = NEVER.SerializeToString()
    body = PREFIX.pack(0, len(message)) + message
    stream = raw.start_raw("Ready", body, headers=[("grpc-timeout", "20m")])
    assert raw.reason_for(stream) == "REASON_TIMEOUT"


def test_a_large_message_that_timed_out_halfway_makes_room_for_the_next(raw):
    def start_and_stall(**options):
        return raw.start_raw("Infer", PREFIX.pack(0, 60 * MIB) + b"1", end=False, **options)

    stalled = start_and_stall(headers=[("grpc-timeout", "50m")])
    waiting = start_and_stall()
    assert raw.reason_for(stalled) == "REASON_TIMEOUT"
    raw.await_room(waiting, MIB)


def test_a_client_that_says_goodbye_still_gets_its_large_reply(raw, client):
    lease = client.lease(4 * MIB)
    lease.memory[:] = b"x" * (4 * MIB)
    stream = raw.start("Read", pb.ReadRequest(session=client.token, slice=lease.slice()))
    raw.say_goodbye()
    reply = pb.ReadResponse.FromString(raw.read_reply(stream)[PREFIX.size :])
    assert reply.data == b"x" * (4 * MIB)


def test_no_number_of_cancellations_costs_a_client_its_connection(raw):
    for _ in range(10_000):
        raw.cancel(raw.start("Ready", NEVER))
    assert raw.reason_for(raw.start("Teleport", NEVER)) == "REASON_METHOD_UNKNOWN"


def start_write(client, lease, offset, data, compression=None):
    request = pb.WriteRequest(session=client.token, lease_id=lease.id, offset=offset, data=data)
    stub = client.wire.channel.unary_unary(
        f"/{SERVICE.full_name}/Write", request_serializer=pb.WriteRequest.SerializeToString
    )
    return GrpcCall(stub.future(request, timeout=DEADLINE, compression=compression))


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_large_messages_that_start_together_all_arrive(client, compression):
    chunks = [bytes([number]) * (12 * MIB - number * KIB) for number in range(1, 11)]
    lease = client.lease(120 * MIB)
    offsets = range(0, 120 * MIB, 12 * MIB)
    calls = [
        start_write(client, lease, offset, chunk, compression)
        for offset, chunk in zip(offsets, chunks, strict=True)
    ]
    calls.pop(7).cancel()
    client.assert_works()
    for call in calls:
        call.result()
    for offset, chunk in list(zip(offsets, chunks, strict=True))[:7]:
        assert lease.memory[offset : offset + len(chunk)] == chunk
    assert lease.memory[offsets[-1]] == 10


def test_the_limit_holds_for_a_message_as_it_is_decompressed(client):
    with refused("LIMIT_EXCEEDED", "decompressed", "64 MiB"):
        start_write(client, client.lease(), 0, bytes(65 * MIB), grpc.Compression.Gzip).result()
    client.assert_works()
