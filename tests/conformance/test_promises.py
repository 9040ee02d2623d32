"""No lease shows earlier data, and a timeout holds whatever Triton and the daemon do."""

import contextlib
import signal
import time

import numpy as np
import pytest

from conformance.checks import cancel
from conformance.driver import Failure, refused
from conformance.tensors import four, ints, same
from support import wait_until

TIMEOUT_MS = 200
MOST_SECONDS = 5.0
"""For a call with that timeout, on an overloaded machine. Its obstacle stays until it returns."""
TOKENS = 400
TOKEN_ROOM = {"INPUT0": [TOKENS], "OUTPUT0": [TOKENS]}
FAILED_FRAMES = 6


@contextlib.contextmanager
def promptly():
    began = time.monotonic()
    try:
        yield
    finally:
        assert time.monotonic() - began < MOST_SECONDS


@contextlib.contextmanager
def stopped(server):
    server.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.send_signal(signal.SIGCONT)


def time_out_once_sent(call):
    """In a stalled driver the timeout may pass before the request is sent, which has no effect."""

    def was_sent():
        with promptly(), pytest.raises(Failure) as caught:
            call(timeout_ms=TIMEOUT_MS)
        assert (caught.value.reason, caught.value.retryable) == ("TIMEOUT", True), caught.value
        return caught.value.outcome == "UNKNOWN"

    wait_until(was_sent, "a timeout whose outcome is unknown")


def tokens(count, value):
    return {"INPUT0": np.full(count, value, np.int32)}


def row(value):
    return np.full((1, 16), value, np.int32)


@pytest.mark.parametrize("pooled", [False, True], ids=["lease", "pool"])
def test_a_lease_starts_as_zeros(load, pooled):
    model = load("identity_int32")
    pool = model.make("pool", size=1, shapes=TOKEN_ROOM) if pooled else None

    def take():
        return pool.make("acquire") if pooled else model.make("lease", shapes=TOKEN_ROOM)

    for turn in (1, 2, 3):
        with contextlib.closing(take()) as lease:
            assert same(lease.run()["OUTPUT0"], np.zeros(TOKENS, np.int32))
            assert lease.run(tokens(TOKENS, turn))["OUTPUT0"].sum() == TOKENS * turn
    assert take().make("view", name="INPUT0").call("peek")["values"] == [0] * TOKENS


def test_a_lease_shows_nothing_of_a_simple_inference(load):
    model, count = load("identity_int32"), 16_384
    model.infer(tokens(count, 7))
    lease = model.make("lease", shapes={"INPUT0": [count]})
    assert same(lease.run()["OUTPUT0"], np.zeros(count, np.int32))


@contextlib.contextmanager
def triton_is_stopped(daemon, _):
    with stopped(daemon.triton):
        yield


@contextlib.contextmanager
def the_model_hangs(daemon, _):
    with daemon.triton.gate("simple"):
        yield


@contextlib.contextmanager
def triton_is_killed(daemon, lease):
    """It dies with a request in its hands, which nothing can settle until it is back."""
    gate = daemon.triton.gate()
    running = lease.start("run", options={"parameters": gate.parameters})
    gate.wait_for_arrival()
    daemon.triton.kill()
    with refused("UPSTREAM_UNAVAILABLE"):
        running.reply()
    yield
    daemon.triton.start()


@contextlib.contextmanager
def the_daemon_is_stopped(daemon, _):
    with stopped(daemon):
        yield


@pytest.mark.parametrize(
    "outage", [triton_is_stopped, the_model_hangs, triton_is_killed, the_daemon_is_stopped]
)
def test_the_camera_loop_keeps_its_pace(connect, make_daemon, make_triton, triton, outage):
    upstream = make_triton() if outage is triton_is_killed else triton
    upstream.load("simple")
    daemon = make_daemon(upstream, http=True)
    lease = connect(daemon).model("simple").make("lease")
    lease.run({"INPUT0": row(0), "INPUT1": row(1000)})

    with outage(daemon, lease):
        for frame in range(1, FAILED_FRAMES + 1):
            with promptly():
                lease.call("write", inputs={"INPUT0": row(frame)})
                with pytest.raises(Failure) as caught:
                    lease.run(timeout_ms=TIMEOUT_MS, request_id=str(frame))
            assert caught.value.reason in ("TIMEOUT", "UPSTREAM_UNAVAILABLE"), caught.value
        assert len(daemon.files()) <= 2
        lease.call("write", inputs={"INPUT0": row(77)})

    daemon.wait_for_upstream()
    assert same(lease.run(request_id="77")["OUTPUT0"], row(1077))
    assert same(lease.run({"INPUT0": row(78)}, request_id="78")["OUTPUT0"], row(1078))
    for seen in upstream.journal("simple"):  # No frame was changed under its request.
        frame = int(seen["id"]) if seen["id"].isdigit() else 0
        assert seen["inputs"] == {"INPUT0": [[frame] * 16], "INPUT1": [[1000] * 16]}


def test_taking_a_view_does_not_wait_for_an_abandoned_request(load, triton):
    lease, gate = load("slow").make("lease"), triton.gate()
    lease.call("write", inputs=four(1))
    cancel(lease, gate)
    with promptly():
        assert lease.make("view", name="INPUT0").call("peek")["values"] == [1] * 4


def test_a_lease_keeps_its_timeout_while_the_daemon_is_stopped(load, daemon):
    lease = load("slow").make("lease")
    lease.run(four(1))
    with stopped(daemon):
        time_out_once_sent(lease.run)
        with promptly(), refused("TIMEOUT", outcome="NOT_RUN"):
            lease.run(four(2), timeout_ms=TIMEOUT_MS)
    assert same(lease.run()["OUTPUT0"], ints(2, 2, 2, 2))


@pytest.mark.parametrize("warm", [False, True], ids=["first", "later"])
def test_simple_inference_keeps_its_timeout_while_the_daemon_is_stopped(load, daemon, warm):
    model, inputs = load("identity_int32"), tokens(16_384, 1)
    if warm:
        model.infer(inputs)
    with stopped(daemon):
        for _ in range(2):
            with promptly(), refused("TIMEOUT"):
                model.infer(inputs, timeout_ms=TIMEOUT_MS)
    assert same(model.infer(tokens(16_384, 2))["OUTPUT0"], np.full(16_384, 2, np.int32))


def test_a_request_that_times_out_while_it_waits_for_its_lease_has_not_run(load, daemon):
    model = load("identity_int32")
    with stopped(daemon), refused("TIMEOUT", outcome="NOT_RUN"):
        model.infer(tokens(16_384, 1), timeout_ms=50)


def test_a_timeout_holds_when_the_socket_is_full(load, daemon):
    model = load("slow")
    model.infer(four(1))
    options = {"timeout_ms": TIMEOUT_MS, "parameters": {"ballast": "x" * 500_000}}
    with stopped(daemon):
        for _ in range(2):
            with promptly():
                calls = [model.start("infer", inputs=four(2), options=options) for _ in range(3)]
                for call in calls:
                    with refused("TIMEOUT"):
                        call.reply()
    assert same(model.infer(four(3))["OUTPUT0"], ints(3, 3, 3, 3))


def test_a_stream_keeps_its_timeout_while_the_daemon_is_stopped(load, daemon):
    model, inputs = load("repeat"), {"COUNT": ints(2)}
    assert len(list(model.make("stream", inputs=inputs).parts())) == 2
    with stopped(daemon), promptly(), refused("TIMEOUT"):
        list(model.make("stream", inputs=inputs, options={"timeout_ms": TIMEOUT_MS}).parts())
    assert len(list(model.make("stream", inputs=inputs).parts())) == 2


def test_a_stream_that_has_begun_keeps_its_timeout_while_the_daemon_is_stopped(load, daemon):
    stream = load("repeat").make("stream", inputs={"COUNT": ints(-1)}, options={"timeout_ms": 500})
    with refused("TIMEOUT"):  # On a loaded machine even the first part may be late.
        next(stream.parts())
        with stopped(daemon), promptly():
            list(stream.parts())
