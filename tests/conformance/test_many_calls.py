"""More calls at once than a library keeps open for one model."""

import contextlib

import numpy as np
import pytest

from conformance.checks import assert_echo, cancel, of_session
from conformance.driver import Failure, refused
from conformance.tensors import four, image, ints
from support import wait_until
from support.repository import identity_config

TOO_MANY = 4200
MOST_OPEN_REQUESTS = 3072
MORE_THAN_THE_OPEN_SETTLES = 270
ONE = {"INPUT0": ints(1)}
FOUR_MIB = {"shapes": {"INPUT0": [1024, 1024]}}
ONE_SLOT = "sequence_batching { max_sequence_idle_microseconds: 3600000000 }"


@pytest.fixture(scope="module")
def triton(large_pool_triton):
    return large_pool_triton


def wait_until_all_are_sent(daemon, at_least):
    seen = [0]

    def has_levelled_off():
        seen.append(of_session(daemon, "in_flight"))
        return seen[-2] == seen[-1] >= at_least

    wait_until(has_levelled_off, "the library to send all that it will")


def test_calls_wait_their_turn_and_hold_up_nothing_that_frees(connect, make_daemon, triton):
    triton.load("counter", "matrix", "repeat", "running_sums")
    daemon = make_daemon(config={"limits": {"total": {"memory": "6MiB"}}})
    client, gate = connect(daemon), triton.gate()
    counter, lease = client.model("counter"), client.model("matrix").make("lease", **FOUR_MIB)
    sequence = client.model("running_sums").make("sequence")
    sequence.step(1)
    stream = client.model("repeat").make("stream", inputs={"COUNT": ints(-1)})
    next(stream.parts())
    lease.call("write", inputs={"INPUT0": np.ones((1, 1), np.float32)})
    abandoned = lease.start("run", options={"parameters": gate.parameters})
    gate.wait_for_arrival()
    neighbour = connect(daemon).model("matrix")

    def lease_the_same_memory():
        with contextlib.suppress(Failure):
            return neighbour.make("lease", **FOUR_MIB)

    others = of_session(daemon, "in_flight")
    with triton.gate("counter"):
        crowd = counter.start("infer", inputs=ONE, times=TOO_MANY)
        wait_until_all_are_sent(daemon, others + MOST_OPEN_REQUESTS)
        # It is made as the others were, since a blocking call may have a socket of its own.
        late = counter.start("infer", inputs=ONE, options={"timeout_ms": 50}, times=1)
        with refused("TIMEOUT", outcome="NOT_RUN"):
            late.results()

        abandoned.give_up()
        with refused("CANCELLED"):
            abandoned.reply()
        gate.open()
        for each in (lease, stream, sequence):
            each.close()
        wait_until(lease_the_same_memory, "the lease to be released")
        wait_until(lambda: triton.journal("repeat")[-1]["event"] == "cancelled", "the stream's end")
        wait_until(lambda: triton.journal("running_sums")[-1]["end"], "the sequence's end")
    assert len({result["RUNS"].item() for result in crowd.results()}) == TOO_MANY


@pytest.mark.parametrize(
    ("times", "byte_size", "sent"), [(3300, 3, 3000), (36, 8 << 20, 8)], ids=["many", "large"]
)
def test_a_hung_model_holds_up_no_other(connect, make_daemon, triton, times, byte_size, sent):
    """The large ones go inline, and are more than the daemon buffers for a connection."""
    triton.load("image_sum", "echo")
    daemon = make_daemon(config={"limits": {"total": {"leases": 0}}})
    client = connect(daemon)
    with triton.gate("image_sum"):
        crowd = client.model("image_sum").start("infer", inputs=image(byte_size), times=times)
        wait_until_all_are_sent(daemon, sent)
        (answer,) = client.model("echo").start("infer", inputs=four(1), times=1).results()
        assert_echo(answer, 1)
    assert [result["SUM"].item() for result in crowd.results()] == [byte_size // 3 * 3] * times


def test_steps_all_run_and_do_not_starve_the_holder_of_their_slot(client, daemon, triton):
    model = client.model(triton.add_model("one_slot", identity_config("INT32", [1]) + ONE_SLOT))
    holder, waiter = model.make("sequence"), model.make("sequence")
    holder.step(1)
    crowd = waiter.start("step", inputs=ONE, times=TOO_MANY)
    wait_until_all_are_sent(daemon, 1)
    assert [holder.step(2), holder.step(3, end=True)] == [2, 3]
    assert [result["OUTPUT0"].item() for result in crowd.results()] == [1] * TOO_MANY


def test_requests_abandoned_to_a_hung_model_hold_up_no_other(connect, make_daemon, triton):
    triton.load("matrix", "slow")
    daemon = make_daemon()
    client, gate = connect(daemon), triton.gate()
    hung, lease = client.model("matrix"), client.model("slow").make("lease")
    with triton.gate("matrix"):
        # All are sent before any is abandoned, since the daemon would then hold the others back.
        large, small = ({"INPUT0": np.ones((1, width), np.float32)} for width in (4100, 1))
        in_leases = hung.start("infer", inputs=large, times=MORE_THAN_THE_OPEN_SETTLES)
        wait_until_all_are_sent(daemon, MORE_THAN_THE_OPEN_SETTLES)
        inline = hung.start("infer", inputs=small, times=3000)
        wait_until_all_are_sent(daemon, 3000)
        for crowd in (in_leases, inline):
            crowd.give_up()
            with refused("CANCELLED"):
                crowd.results()

        lease.call("write", inputs=four(1))
        cancel(lease, gate)
        gate.open()
        assert_echo(lease.run(four(2)), 2)
