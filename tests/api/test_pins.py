"""A request holds its slices until it has settled, however early its caller gives up."""

import pytest

from api.client import refused
from api.routes import both_ports, every_route, lane_only
from api.tensors import assert_same, describe
from api.unsettled import assert_unsettled, time_out
from api.wire import Refusal
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["slow"]


def test_slices_in_flight_are_busy_to_the_byte(client, gate):
    lease = client.lease()
    held = client.hold(gate, "slow", **lease.io(1, offset=64))  # Reads 64-79, writes 128-143.
    assert client.lease_status(lease).pins == 2

    def read_at(offset):
        client.infer("echo", [describe("INPUT0", [0], slice=lease.slice(offset, 4))])

    def write_at(offset):
        client.infer("echo", {"INPUT0": [0]}, [lease.room("OUTPUT0", offset, 4)])

    def copy_from(offset):
        client.call("Read", slice=lease.slice(offset, 4))

    def copy_to(offset):
        client.call("Write", lease_id=lease.id, offset=offset, data=bytes(4))

    for offset in 60, 61, 79, 80, 124, 125, 143, 144:
        over_input, over_output = 60 < offset < 80, 124 < offset < 144
        for touch in read_at, copy_from, write_at, copy_to:
            if over_output or (over_input and touch in (write_at, copy_to)):
                with refused("SLICE_BUSY") as error:
                    touch(offset)
                assert error.retryable
            else:
                touch(offset)

    gate.open()
    assert_same(client.finish(held)["OUTPUT0"], [1] * 4)
    write_at(128)


@every_route
def test_a_timeout_answers_at_once_and_the_late_output_lands_in_no_newer_result(client, gate):
    lease = client.lease()
    number, error = time_out(client, gate, lease, 1)
    assert (error.outcome, error.settled) == (pb.OUTCOME_UNKNOWN, False)

    with refused("SLICE_BUSY"):
        client.infer("echo", {"INPUT0": [2] * 4}, [lease.room("OUTPUT0", 64, 16)])
    client.infer("echo", **lease.io(3, offset=128))
    assert_unsettled(client, number)

    gate.open()
    client.call("Settle", number=number)
    assert lease.holds_output(1)
    assert lease.holds_output(3, offset=128)
    assert_same(client.infer("slow", **lease.io(4))["OUTPUT0"], [4] * 4)
    assert client.status().counters.registrations == 1


@every_route
def test_a_cancelled_request_stays_pinned_until_triton_answers(client, gate):
    lease = client.lease()
    call = client.hold(gate, "slow", **lease.io(1), number=1)
    call.cancel()
    with refused("CANCELLED") as error:
        call.result()
    assert not error.settled
    assert_unsettled(client, 1)
    assert client.lease_status(lease).pins == 2

    settling = client.start("Settle", number=1)
    gate.open()
    settling.result()
    assert lease.holds_output(1)
    client.assert_works(lease)


@every_route
def test_a_lease_released_in_flight_drains(client, daemon, gate):
    lease = client.lease()
    call = client.hold(gate, "slow", **lease.io(1))
    client.call("Release", lease_id=lease.id)

    assert client.lease_status(lease).state == "draining"
    assert client.status().memory[0].draining_bytes == lease.info.byte_size
    assert len(daemon.registrations()) == 1
    with refused("LEASE_UNKNOWN"):
        client.infer("echo", **lease.io(2, offset=128))

    gate.open()
    assert_same(client.finish(call)["OUTPUT0"], [1] * 4)
    wait_until(lambda: not client.status().leases)
    assert (daemon.files(), daemon.registrations()) == ([], [])


def test_settle_returns_for_a_request_that_has_been_answered(client):
    client.infer("echo", {"INPUT0": [1]}, number=1)
    with refused("TENSOR_MISMATCH"):
        client.infer("echo", number=2)
    for number in 1, 2, 1:
        client.call("Settle", number=number)
    assert client.session_status().in_flight == 0


def test_settle_bars_a_request_that_has_yet_to_arrive_and_no_other(client, other):
    lease = client.lease()
    client.call("Settle", number=2)
    client.infer("echo", {"INPUT0": [1]}, number=3)
    client.infer("echo", {"INPUT0": [1]}, number=1)
    other.infer("echo", {"INPUT0": [1]}, number=2)

    with refused("REQUEST_BARRED") as error:
        client.infer("echo", **lease.io(1), number=2)
    assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
    assert client.sent_upstream() == 3
    assert lease.holds_output(0)


def test_a_number_names_one_request_at_a_time(client, gate):
    call = client.hold(gate, "slow", {"INPUT0": [1] * 4}, number=1)
    with refused("INVALID_REQUEST"):
        client.infer("echo", {"INPUT0": [1]}, number=1)
    with refused("INVALID_REQUEST"):
        client.call("Settle", number=0)
    assert_unsettled(client, 1)
    gate.open()
    assert_same(client.finish(call)["OUTPUT0"], [1] * 4)


@both_ports
@pytest.mark.parametrize("give_up", ["timeout", "cancel"])
def test_a_loop_that_gives_up_at_any_instant_never_sees_a_stale_answer(client, give_up):
    lease = client.lease()
    for number in range(1, 200, 2):
        timeout_us = 10 * number if give_up == "timeout" else 0
        call = client.start_infer("slow", **lease.io(-1), number=number, timeout_us=timeout_us)
        if give_up == "cancel":
            call.cancel()
        try:
            call.result()
        except Refusal as refusal:
            assert refusal.reason in ("TIMEOUT", "CANCELLED")
            if not refusal.error.settled:
                client.call("Settle", number=number)
        client.infer("echo", **lease.io(number), number=number + 1)
        assert lease.holds_output(number)
    assert client.lease_status(lease).pins == 0


@lane_only
def test_settles_that_time_out_do_not_pile_up(client, gate):
    client.hold(gate, "slow", **client.lease().io(1), number=1)
    # Together they would be more than the daemon holds for one connection.
    for _ in range(9):
        for call in [client.start("Settle", number=1, timeout_us=1) for _ in range(2000)]:
            with refused("TIMEOUT"):
                call.result()
    gate.open()
    client.call("Settle", number=1)
