import os
import shutil
import signal

import pytest

from api.client import KIB, MIB, refused
from api.routes import both_ports, every_route, lane_only
from api.tensors import describe, encode
from api.wire import Refusal
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb


@pytest.mark.parametrize("size", [1, 4097, 64 * KIB + 1, 5 * MIB + 1, 8 * MIB])
def test_a_lease_is_zeroed_reserved_and_registered(client, daemon, size):
    (info,) = client.call("Lease", byte_size=size).leases
    assert info.id != 0
    assert info.memory == pb.MEMORY_KIND_HOST
    assert size <= info.byte_size < size + 4 * KIB
    assert os.stat(info.path).st_blocks * 512 >= info.byte_size

    lease = client.map(info)
    assert lease.memory[:] == bytes(info.byte_size)
    assert daemon.files() == [lease.path]
    wait_until(lambda: len(daemon.registrations()) == 1)


@lane_only
def test_a_few_leases_are_granted_while_triton_registers_them(client, daemon, triton):
    def ask(meanwhile):
        return client.start("Lease", byte_size=4 * KIB, register_meanwhile=meanwhile)

    triton.send_signal(signal.SIGSTOP)
    try:
        calls = [ask(meanwhile=False), *(ask(meanwhile=True) for _ in range(11))]
        lease = client.map(calls.pop(1).result().leases[0])
        request = client.start_infer("echo", **lease.io(5))
        wait_until(
            lambda: [it.registration for it in client.status().leases] == ["registering"] * 12
        )
        states = [it.state for it in client.status().leases]
    finally:
        triton.send_signal(signal.SIGCONT)

    assert states == ["allocating", *["leased"] * 7, *["allocating"] * 4]
    request.result()
    assert lease.holds_output(5)
    for call in calls:
        client.assert_works(client.map(call.result().leases[0]))


def test_release_removes_the_file_and_the_registration(client, daemon):
    kept, released = client.lease(), client.lease()
    client.assert_works(kept)
    client.assert_works(released)
    client.release(released)

    wait_until(lambda: daemon.files() == [kept.path] and len(daemon.registrations()) == 1)
    wait_until(lambda: client.session_status().held_bytes == kept.info.byte_size)
    with refused("LEASE_UNKNOWN", released.id):
        client.call("Release", lease_id=released.id)
    client.assert_works(kept)


def test_a_region_never_passes_to_another_session(client, other, daemon):
    first = client.lease()
    first.memory[:6] = b"secret"
    client.call("Release", lease_id=first.id)
    wait_until(lambda: not daemon.files())

    second = other.lease()
    assert second.id != first.id
    assert second.path != first.path
    assert not any(second.memory[:])
    second.memory[:6] = b"others"
    assert first.memory[:6] == b"secret"


@both_ports
def test_a_lease_can_be_released_straight_after_its_reply(client, daemon):
    for _ in range(100):
        lease = client.lease()
        client.assert_works(lease)
        client.release(lease)
    wait_until(lambda: not client.status().leases)
    assert (daemon.files(), daemon.registrations()) == ([], [])


def test_write_and_read_see_the_mapped_bytes(client):
    lease = client.lease()
    client.call("Write", lease_id=lease.id, offset=4090, data=b"abcdef")
    assert lease.memory[4089:] == b"\0abcdef"
    lease.memory[10:13] = b"xyz"
    assert client.call("Read", slice=lease.slice(9, 5)).data == b"\0xyz\0"


def test_empty_chunks_are_fine(client):
    lease = client.lease()
    client.call("Write", lease_id=lease.id, offset=7)
    assert client.call("Read", slice=lease.slice(7, 0)).data == b""


def test_chunks_may_be_16_mib_and_no_more(client):
    lease = client.lease(17 * MIB)
    chunk = os.urandom(16 * MIB)
    client.call("Write", lease_id=lease.id, offset=1, data=chunk)
    assert client.call("Read", slice=lease.slice(1, len(chunk))).data == chunk
    with refused("LIMIT_EXCEEDED"):
        client.call("Write", lease_id=lease.id, data=chunk + b"x")
    with refused("LIMIT_EXCEEDED"):
        client.call("Read", slice=lease.slice(0, len(chunk) + 1))


@every_route
def test_a_client_that_cannot_map_infers_through_write_and_read(client):
    (info,) = client.call("Lease", byte_size=128).leases
    values = [3, 1, 4, 1]
    client.call("Write", lease_id=info.id, data=encode(values))
    source = describe("INPUT0", values, slice=pb.Slice(lease_id=info.id, byte_size=64))
    room = pb.Slice(lease_id=info.id, offset=64, byte_size=64)

    call = client.start_infer("echo", [source], [pb.RequestedOutput(name="OUTPUT0", slice=room)])

    (output,) = call.result().outputs
    assert client.call("Read", slice=output.slice).data == encode(values)


@pytest.mark.parametrize("size", ["twice /dev/shm", 2**63, 2**64 - 1])
def test_a_size_that_cannot_be_held_is_refused(client, daemon, size):
    if isinstance(size, str):
        size = 2 * shutil.disk_usage("/dev/shm").total
    with refused("OUT_OF_MEMORY"):
        client.call("Lease", byte_size=size)
    wait_until(lambda: not client.status().leases)
    assert not daemon.files()
    assert client.status().memory[0].leased_bytes == 0
    client.assert_works()


def test_a_lease_needs_a_size_and_a_known_kind_of_memory(client):
    for fields in {}, {"byte_size": 0}, {"byte_size": 1, "placement": {"memory": 99}}:
        with refused("INVALID_REQUEST"):
            client.call("Lease", **fields)
    client.assert_works()


def test_without_a_gpu_auto_falls_back_and_cuda_says_why(make_daemon, connect):
    client = connect(make_daemon(env={"CUDA_VISIBLE_DEVICES": ""}))
    with refused("MEMORY_UNAVAILABLE"):
        client.call("Lease", byte_size=128, placement={"memory": pb.MEMORY_KIND_CUDA})

    (info,) = client.call("Lease", byte_size=128, placement={"memory": pb.MEMORY_KIND_AUTO}).leases
    assert info.memory == pb.MEMORY_KIND_HOST
    assert client.lease_status(info).fallback_reason == info.fallback_reason != ""
    client.assert_works(client.map(info))


def test_another_sessions_lease_is_as_unknown_as_none(client, other):
    theirs = other.lease()
    theirs.memory[:4] = b"mine"
    for lease_id in theirs.id, 0, 2**64 - 1:
        with refused("LEASE_UNKNOWN"):
            client.call("Write", lease_id=lease_id, data=b"ours")
        with refused("LEASE_UNKNOWN"):
            client.call("Read", slice={"lease_id": lease_id, "byte_size": 4})
        with refused("LEASE_UNKNOWN"):
            client.call("Release", lease_id=lease_id)
    assert theirs.memory[:4] == b"mine"
    other.assert_works(theirs)


def test_write_and_read_stay_within_the_lease(client):
    lease = client.lease()
    size = lease.info.byte_size
    for offset in size - 3, size, 2**63, 2**64 - 2:
        with refused("SLICE_OUT_OF_RANGE"):
            client.call("Write", lease_id=lease.id, offset=offset, data=b"four")
        with refused("SLICE_OUT_OF_RANGE"):
            client.call("Read", slice=lease.slice(offset, 4))
    assert not any(lease.memory[:])
    assert lease.path.stat().st_size == size


def test_calls_on_a_session_need_its_token(client):
    lease = client.lease()
    calls = {
        "Lease": {"byte_size": 1},
        "Release": {"lease_id": lease.id},
        "Write": {"lease_id": lease.id, "data": b"x"},
        "Read": {"slice": lease.slice()},
        "Settle": {"number": 1},
        "EndSequence": {"model": "echo", "sequence": {"id": 1}},
    }
    for method, fields in calls.items():
        for token in "", "guess", client.token[:-1]:
            with refused("SESSION_UNKNOWN"):
                client.call(method, session=token, **fields)
    client.assert_works(lease)


@lane_only
def test_a_lease_that_its_caller_gave_up_on_is_given_back(client, daemon):
    cancelled = client.start("Lease", byte_size=64 * MIB)
    cancelled.cancel()
    for call in cancelled, client.start("Lease", byte_size=64 * MIB, timeout_us=1):
        try:
            client.call("Release", lease_id=call.result().leases[0].id)
        except Refusal as refusal:
            assert refusal.reason in ("CANCELLED", "TIMEOUT")
    wait_until(lambda: not client.status().leases)
    assert not daemon.files()
