"""Outputs whose size only the model knows."""

import numpy as np

from api.client import MIB, refused
from api.routes import every_route
from api.tensors import assert_same, strings
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["detector", "identity_bytes"]


def detect(client, count, outputs=(), **fields):
    return client.infer("detector", {"COUNT": [count]}, outputs, **fields)


def assert_boxes(result, count):
    boxes = np.arange(4 * count, dtype=np.int32).astype(np.float32).reshape(count, 4)
    assert_same(result["BOXES"], boxes)


def inline_bytes(result):
    return sum(len(tensor.data) for tensor in result.response.outputs)


@every_route
def test_no_guess_is_needed_and_the_model_runs_once(client, triton):
    for count in 0, 3, 5000:
        result = detect(client, count)
        assert_boxes(result, count)
        assert not result.response.leases
    assert len(triton.journal("detector")) == 3


@every_route
def test_a_200_mb_output_comes_in_a_new_lease(client, triton, daemon):
    (output,) = (
        response := client.start_infer("detector", {"COUNT": [12_500_000]}, ["BOXES"]).result()
    ).outputs
    (info,) = response.leases
    assert (output.slice.lease_id, output.slice.byte_size) == (info.id, 200_000_000)
    with memoryview(client.map(info).memory) as view:
        boxes = np.frombuffer(view, np.float32, 50_000_000, output.slice.offset)
        samples = np.append(np.arange(0, 50_000_000, 997), 49_999_999)
        right = np.array_equal(boxes[samples], samples.astype(np.float32))
        del boxes
    assert right
    assert len(triton.journal("detector")) == 1
    wait_until(lambda: daemon.resident_bytes() < 150 * MIB, "the daemon to drop its copy")


@every_route
def test_outputs_above_the_inline_limit_come_in_a_lease_of_the_session(client, daemon):
    for limit, count in (None, 100_000), (1000, 100), (0, 1):
        result = detect(client, count, inline_limit=limit)
        assert inline_bytes(result) <= (MIB if limit is None else limit)
        assert_boxes(result, count)
        assert_same(result["LABELS"], list(range(count)))
        assert all(tensor.slice.offset % 64 == 0 for tensor in result.response.outputs)

        assert client.session_status().leases == len(result.response.leases) > 0
        for info in result.response.leases:
            client.release(client.leases[info.id])
        wait_until(lambda: not client.status().leases)
    assert not daemon.files()


@every_route
def test_an_output_that_just_fits_the_limit_stays_inline(client):
    assert not detect(client, 10, ["BOXES"], inline_limit=160).response.leases
    assert detect(client, 10, ["BOXES"], inline_limit=159).response.leases


@every_route
def test_a_spilled_output_can_be_the_next_input(client):
    words = strings(b"spilled", b"", b"words")
    spilled = client.infer("identity_bytes", {"INPUT0": words}, inline_limit=0).tensors["OUTPUT0"]
    assert spilled.HasField("slice")
    spilled.name = "INPUT0"
    assert_same(client.infer("identity_bytes", [spilled])["OUTPUT0"], words)


@every_route
def test_without_a_session_everything_is_inline(client):
    result = detect(client, 100_000, session="")
    assert not result.response.leases
    assert_boxes(result, 100_000)


@every_route
def test_a_bound_means_no_copy_and_one_too_small_names_the_size_needed(client, triton):
    lease = client.lease()
    room = [lease.room("BOXES", 0, 64)]
    result = detect(client, 3, room)
    assert result.tensors["BOXES"].slice == lease.slice(0, 48)
    assert_boxes(result, 3)

    with refused("OUTPUT_TOO_SMALL", "BOXES") as error:
        detect(client, 5000, room)
    assert (error.tensor, error.needed_byte_size) == ("BOXES", 80_000)
    assert (error.outcome, error.settled) == (pb.OUTCOME_RAN, True)
    assert len(triton.journal("detector")) == 2
    assert not any(lease.memory[64:])
    assert_boxes(detect(client, 0, room), 0)


@every_route
def test_a_slice_of_no_bytes_is_a_bound_too(client):
    with refused("OUTPUT_TOO_SMALL", "BOXES") as error:
        detect(client, 2, [client.lease().room("BOXES", 0, 0)])
    assert error.needed_byte_size == 32


@every_route
def test_an_output_that_no_one_waits_for_leaves_no_lease(client, daemon, gate):
    call = client.hold(gate, "detector", {"COUNT": [10]}, inline_limit=0, number=1)
    call.cancel()
    with refused("CANCELLED"):
        call.result()
    wait_until(lambda: client.session_status().traffic.total.cancelled, "the cancel to arrive")
    gate.open()
    client.call("Settle", number=1)
    wait_until(lambda: not client.status().leases)
    assert not daemon.files()


@every_route
def test_a_bound_on_strings_that_is_too_small_names_the_size_needed(client):
    lease = client.lease()
    words = {"INPUT0": strings(b"four", b"")}
    with refused("OUTPUT_TOO_SMALL", "OUTPUT0") as error:
        client.infer("identity_bytes", words, [lease.room("OUTPUT0", 0, 11)])
    assert error.needed_byte_size == 12
    result = client.infer("identity_bytes", words, [lease.room("OUTPUT0", 0, 12)])
    assert_same(result["OUTPUT0"], words["INPUT0"])


def test_settle_names_the_lease_of_a_response_that_may_have_been_lost(client):
    (made,) = detect(client, 5000, number=7, inline_limit=0).response.leases
    assert client.call("Settle", number=7).lease_ids == [made.id]
    assert not client.call("Settle", number=8).lease_ids

    client.call("Release", lease_id=made.id)
    assert not client.call("Settle", number=7).lease_ids
