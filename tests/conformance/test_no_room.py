"""A plain request is answered, as by Triton alone, even if its lease is refused."""

import contextlib

import numpy as np
import pytest

from conformance.checks import assert_echoes, of_session
from conformance.driver import Failure, refused
from conformance.tensors import image, noise, same
from support import wait_until
from support.repository import identity_config

MIB = 1 << 20
LARGE = {"INPUT0": noise(100_000)}
LIMITS = {
    "OUT_OF_MEMORY": {"total": {"memory": "1MiB"}},
    "QUOTA_EXCEEDED": {"total": {"leases": 1}},
}


def refusals(daemon):
    return int(daemon.status()["memory"][0].get("refused", 0))


def sums(call):
    return [result["SUM"].item() for result in call.results()]


def take_all_room(client):
    return client.model("identity_uint8").make(
        "lease", shapes={"INPUT0": [480 << 10], "OUTPUT0": [480 << 10]}
    )


def test_a_burst_that_outgrows_the_memory_is_sent_all_at_once(connect, make_daemon, triton):
    triton.load("image_sum")
    daemon = make_daemon(config={"limits": {"total": {"memory": "3MiB"}}})
    model = connect(daemon).model("image_sum")
    with triton.gate("image_sum"):
        burst = model.start("infer", inputs=image(MIB), times=12)
        wait_until(lambda: burst.done() or of_session(daemon, "in_flight") == 12, "all to be sent")
    assert sums(burst) == [image(MIB)["IMAGES"].sum()] * 12


@pytest.mark.parametrize("reason", LIMITS)
def test_each_kind_of_plain_request_goes_inline(connect, make_daemon, triton, reason):
    triton.load("identity_uint8")
    daemon = make_daemon(config={"limits": LIMITS[reason]})
    client = connect(daemon)
    model = client.model("identity_uint8")
    take_all_room(client)
    with refused(reason):
        take_all_room(client)

    def is_answered_without_a_refusal():
        before = refusals(daemon)
        assert_echoes(model.infer, LARGE)
        return refusals(daemon) == before

    assert not is_answered_without_a_refusal()
    wait_until(is_answered_without_a_refusal)
    (part,) = model.make("stream", inputs=LARGE).parts()
    assert same(part["OUTPUT0"], LARGE["INPUT0"])
    stateful = triton.add_model("large_steps", identity_config("UINT8") + "sequence_batching {}")
    step = client.model(stateful).make("sequence").start("step", inputs=LARGE, end=True)
    assert same(step.outputs()["OUTPUT0"], LARGE["INPUT0"])
    batched = client.model(triton.add_model("rows", identity_config("UINT8", max_batch_size=8)))
    rows = {"INPUT0": LARGE["INPUT0"].reshape(20, -1)}
    assert_echoes(lambda inputs: batched.infer(inputs, split=True), rows)


def test_the_wait_for_a_refusal_does_not_use_up_the_timeout(connect, make_daemon, triton):
    """A library asks for a rounded size and then the exact one. Each refusal takes 250 ms."""
    triton.load("identity_uint8")
    daemon = make_daemon(config={"limits": LIMITS["OUT_OF_MEMORY"]})
    take_all_room(connect(daemon))

    def is_answered_within_the_daemons_wait():
        """After a stall, a new client starts over."""
        model = connect(daemon).model("identity_uint8")
        with contextlib.suppress(Failure):
            return same(model.infer(LARGE, timeout_ms=490)["OUTPUT0"], LARGE["INPUT0"])

    wait_until(is_answered_within_the_daemons_wait)


def test_what_cannot_go_inline_waits_only_for_earlier_requests(connect, make_daemon, triton):
    triton.load("image_sum", "identity_uint8")
    daemon = make_daemon(config={"limits": {"total": {"memory": "100MiB"}}})
    client, huge = connect(daemon), image(65 * MIB)
    model = client.model("image_sum")
    with triton.gate("image_sum") as gate:
        both = model.start("infer", inputs=huge, times=2)
        gate.wait_for_arrival()
        wait_until(lambda: both.done() or refusals(daemon) > 2, "the second to ask again")
        with refused("TIMEOUT", outcome="NOT_RUN"):
            model.infer(huge, timeout_ms=100)
    assert sums(both) == [huge["IMAGES"].sum(dtype=np.int64)] * 2

    def take_half():
        with contextlib.suppress(Failure):
            shapes = {"INPUT0": [8 * MIB], "OUTPUT0": [32 * MIB]}
            return connect(daemon).model("identity_uint8").make("lease", shapes=shapes)

    wait_until(take_half, "the idle lease to be given up")
    with refused("OUT_OF_MEMORY", "limits.total.memory is 100 MiB", outcome="NOT_RUN"):
        model.infer(huge)


def test_what_cannot_go_inline_does_not_wait_for_a_stream(connect, make_daemon, triton):
    """The program may be going to read the stream afterwards."""
    triton.load("image_sum", "identity_uint8")
    daemon = make_daemon(config={"limits": {"total": {"memory": "66MiB"}}})
    model = connect(daemon).model("image_sum")
    with triton.gate("image_sum") as gate:
        stream = model.make("stream", inputs=image(3 * MIB))
        gate.wait_for_arrival()
        with refused("OUT_OF_MEMORY", "limits.total.memory is 66 MiB", outcome="NOT_RUN"):
            model.infer(image(65 * MIB))
    assert [part["SUM"].item() for part in stream.parts()] == [3 * MIB]


def test_inputs_that_wait_for_room_hold_up_no_others(language, connect, make_daemon, triton):
    triton.load("image_sum", "identity_uint8")
    daemon = make_daemon(config={"limits": {"total": {"memory": "100MiB"}}})
    client = connect(daemon)
    model, other = client.model("image_sum"), client.model("identity_uint8")
    times = 34 if language == "java" else 3  # Java's futures share 32 threads.
    with triton.gate("image_sum") as gate:
        crowd = model.start("infer", inputs=image(65 * MIB), times=times)
        gate.wait_for_arrival()
        wait_until(lambda: refusals(daemon), "the second to be refused")
        (answer,) = other.start("infer", inputs=LARGE, times=1).results()
        assert same(answer["OUTPUT0"], LARGE["INPUT0"])
        client.close()
        with pytest.raises(Failure):
            crowd.results()


def test_what_can_never_fit_is_refused_while_others_run(connect, make_daemon, triton):
    triton.load("image_sum")
    daemon = make_daemon(config={"limits": {"total": {"memory": "48MiB"}}})
    model = connect(daemon).model("image_sum")
    with triton.gate("image_sum") as gate:
        earlier = model.start("infer", inputs=image(MIB))
        gate.wait_for_arrival()
        with refused("OUT_OF_MEMORY", "limits.total.memory is 48 MiB", outcome="NOT_RUN"):
            model.infer(image(65 * MIB))
    earlier.reply()
