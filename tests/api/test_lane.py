"""The direct lane's framing."""

import contextlib
import random

from api.client import MIB, SECOND_US, refused
from api.lane_wire import LENGTH, framed
from api.routes import lane_only
from api.wire import SERVICE
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

MODELS = ["slow"]
pytestmark = lane_only

CALL = 10**6
FOUR = {"INPUT0": [1] * 4}


def status_frame(call):
    return framed(Frame(call=call, method="GetStatus", request=b"").SerializeToString())


def assert_error(client, call, reason):
    error = client.wire.receive(call).error
    assert error.reason == reason
    assert error.message


def assert_nothing_more(client):
    client.assert_works()
    assert not any(client.wire.unread.values())


def test_frames_may_be_cut_and_joined_anywhere(client, other):
    for byte in status_frame(CALL):
        client.wire.socket.sendall(bytes([byte]))
        other.status()
    client.wire.socket.sendall(b"".join(status_frame(CALL + n) for n in range(1, 100)))
    for n in range(100):
        assert pb.GetStatusResponse.FromString(client.wire.receive(CALL + n).reply).sessions


def test_a_frame_that_cannot_be_parsed_is_answered_and_skipped(client):
    for payload in (
        b"\xff" * 9,
        b"",
        Frame(method="GetStatus", request=b"").SerializeToString(),
    ):
        client.wire.socket.sendall(framed(payload))
        assert_error(client, 0, pb.REASON_INVALID_REQUEST)
    assert_nothing_more(client)


def test_a_small_frame_does_not_overtake_a_large_one(client):
    never = pb.ReadyRequest(model="absent", wait_us=3600 * SECOND_US).SerializeToString()
    # Messages merge when they are joined, so this is the same request.
    large = Frame(call=CALL, method="Ready", request=never * (8 * MIB // len(never)))
    cancel = Frame(call=CALL, cancel=True)
    client.wire.socket.sendall(b"".join(framed(it.SerializeToString()) for it in (large, cancel)))
    assert_error(client, CALL, pb.REASON_CANCELLED)

    client.wire.socket.sendall(framed(b"\xff" * MIB) + status_frame(CALL + 1))
    assert client.wire.receive(CALL + 1).HasField("reply")
    assert client.wire.unread[0].pop().error.reason == pb.REASON_INVALID_REQUEST
    assert_nothing_more(client)


def test_a_frame_that_is_too_large_is_skipped_without_being_kept(client, daemon):
    before = daemon.resident_bytes()
    client.wire.socket.sendall(LENGTH.pack(128 * MIB))
    for _ in range(127):
        client.wire.socket.sendall(bytes(MIB))
    assert daemon.resident_bytes() - before < 32 * MIB
    client.wire.socket.sendall(bytes(MIB))
    assert_error(client, 0, pb.REASON_LIMIT_EXCEEDED)
    assert_nothing_more(client)


def test_an_unknown_method_or_a_malformed_request_fails_its_call(client):
    client.wire.send(call=CALL, method="Teleport", request=b"")
    assert_error(client, CALL, pb.REASON_METHOD_UNKNOWN)
    for method in SERVICE.methods_by_name:
        client.wire.send(call=CALL, method=method, request=b"\xff")
        assert_error(client, CALL, pb.REASON_INVALID_REQUEST)
    assert_nothing_more(client)


def test_the_number_of_an_open_call_cannot_be_reused(client, gate):
    held = client.hold(gate, "slow", FOUR)
    client.wire.socket.sendall(status_frame(held.number))
    assert_error(client, 0, pb.REASON_INVALID_REQUEST)
    gate.open()
    assert held.result().model == "slow"
    client.wire.socket.sendall(status_frame(held.number))
    assert client.wire.receive(held.number).HasField("reply")


def test_every_call_gets_exactly_one_last_frame(client, gate):
    finished = client.start("GetStatus")
    finished.result()
    held = client.hold(gate, "slow", FOUR, number=1)
    for call in finished, held, held:
        call.cancel()
        call.credit(1)
    with refused("CANCELLED"):
        held.result()
    gate.open()
    client.call("Settle", number=1)
    assert_nothing_more(client)


def test_a_connection_may_have_tens_of_thousands_of_calls_open(client, gate):
    client.hold(gate, "slow", FOUR, number=1)
    waiting = [client.start("Settle", number=1) for _ in range(20_000)]
    assert client.session_status().in_flight == 1
    gate.open()
    for call in waiting:
        call.result()
    client.assert_works()


def test_a_client_that_does_not_read_is_not_read_from(client, other, daemon):
    lease = client.lease(MIB)
    before = daemon.resident_bytes()
    read = pb.ReadRequest(session=client.token, slice=lease.slice(0, MIB // 4))
    client.wire.socket.settimeout(0.5)
    calls = []
    with contextlib.suppress(TimeoutError):
        while len(calls) < 4000:
            calls.append(client.wire.start("Read", read))

    other.assert_works()
    assert daemon.resident_bytes() - before < 64 * MIB
    assert len(calls) < 4000


def test_large_reads_that_no_one_collects_do_not_pile_up(client, other, daemon):
    lease = client.lease(8 * MIB)
    before = daemon.resident_bytes()
    calls = [client.start("Read", slice=lease.slice()) for _ in range(40)]
    peak = 0
    for call in calls:
        other.assert_works()
        peak = max(peak, daemon.resident_bytes())
        assert len(call.result().data) == 8 * MIB
    assert peak - before < 128 * MIB


def test_noise_and_half_frames_harm_no_one(client, connect, daemon):
    lease = client.lease()
    noise = random.Random(0)
    valid = client.request("echo", **lease.io(1), session="guess").SerializeToString()
    for _ in range(20):
        stranger = connect(daemon, session=False)
        for call in range(1, 30):
            damaged = bytearray(valid)
            damaged[noise.randrange(len(valid))] = noise.randrange(256)
            method = noise.choice(["Infer", "InferStream", "Lease", "Write", "Read", "Settle"])
            stranger.wire.send(call=call, method=method, request=bytes(damaged))
            stranger.wire.socket.sendall(framed(noise.randbytes(noise.randrange(20))))
        stranger.wire.socket.sendall(noise.randbytes(noise.randrange(12)))
        stranger.close()
    client.assert_works(lease)
    wait_until(lambda: len(client.status().sessions) == 1)
