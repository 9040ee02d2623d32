"""Deadlines, cancellations and pools. Triton goes on using the memory of an abandoned request."""

import concurrent.futures
import contextlib
import threading
import time

import pytest

from conformance.checks import assert_echo, cancel
from conformance.driver import Failure, refused
from conformance.tensors import four, noise, same
from support import wait_until

CALLERS = 200
POOL_SIZE = 8


def time_out(lease, gate):
    """On a loaded machine a short timeout may pass before Triton has the request."""
    timeout_ms = 200
    while not gate.arrivals:
        with refused("TIMEOUT"):
            lease.run(timeout_ms=timeout_ms, parameters=gate.parameters)
        timeout_ms *= 2


@pytest.mark.parametrize("abandon", [time_out, cancel])
@pytest.mark.parametrize("pooled", [False, True], ids=["lease", "pool"])
def test_memory_is_reused_only_once_triton_is_done(load, daemon, triton, abandon, pooled):
    model, gate = load("slow"), triton.gate()
    pool = model.make("pool", size=1) if pooled else None
    lease = pool.make("acquire") if pooled else model.make("lease")
    (file,) = daemon.files()
    lease.call("write", inputs=four(1111))
    abandon(lease, gate)

    def reuse():
        if pooled:
            lease.close()
        return (pool.make("acquire") if pooled else lease).run(four(2222))

    with concurrent.futures.ThreadPoolExecutor() as threads, gate:
        reusing = threads.submit(reuse)
        time.sleep(0.3)  # Enough for a careless library to show itself.
        assert four(2222)["INPUT0"].tobytes() not in file.read_bytes()
    assert_echo(reusing.result(), 2222)


def test_simple_inference_goes_on_after_a_timeout(load, triton):
    model, gate = load("slow"), triton.gate()
    with refused("TIMEOUT", retryable=True):
        model.infer(four(1), timeout_ms=200, parameters=gate.parameters)
    assert_echo(model.infer(four(2)), 2)
    gate.open()
    assert_echo(model.infer(four(3)), 3)


def test_a_cancellation_that_crosses_the_answer_spoils_no_later_one(load, daemon):
    """The cancellations come ever later, to meet some of the large answers on their way."""
    sent = noise(1_100_000)
    lease = load("identity_uint8").make("lease", shapes={"INPUT0": sent.shape})
    lease.call("write", inputs={"INPUT0": sent})
    for attempt in range(40):
        running = lease.start("run")
        time.sleep(attempt * 0.0005)
        running.give_up()
        try:
            assert same(running.outputs()["OUTPUT0"], sent)
        except Failure as failure:
            assert failure.reason == "CANCELLED"
    assert same(lease.run({"INPUT0": sent[::-1]})["OUTPUT0"], sent[::-1])
    assert len(daemon.files()) <= 4


def test_a_request_that_expires_in_the_daemons_queue_has_not_run(connect, make_daemon, triton):
    triton.load("slow")
    daemon = make_daemon(config={"models": {"slow": {"max_in_flight": 1}}})
    model, gate = connect(daemon).model("slow"), triton.gate()
    model.start("infer", inputs=four(1), options={"parameters": gate.parameters})
    gate.wait_for_arrival()
    outcomes = []

    def is_known_three_times_in_a_row():
        """A starved daemon may answer too late now and then."""
        with pytest.raises(Failure, match="TIMEOUT") as caught:
            model.infer(four(2), timeout_ms=50)
        outcomes.append(caught.value.outcome)
        return outcomes[-3:] == ["NOT_RUN"] * 3

    wait_until(is_known_three_times_in_a_row, "the library to wait for the daemon's verdict")


def run_callers(triton, borrow):
    """Each caller must get its own answer, though every third abandons its request.

    Half of those do so at once, and half when the model has the request, which then answers late.
    `borrow(inputs)` is a context that gives a function from options to a running call.
    """
    gates = {number: triton.gate() for number in range(0, CALLERS, 3)}
    together = threading.Barrier(CALLERS)

    def call(number):
        together.wait()
        with borrow(four(number)) as start:
            if number not in gates:
                assert_echo(start({}).outputs(), number)
                return
            with gates[number] as gate:
                running = start({"parameters": gate.parameters | {"delay_ms": 5}})
                if number % 2:
                    gate.wait_for_arrival()
                running.give_up()
                with refused("CANCELLED"):
                    running.reply()

    with concurrent.futures.ThreadPoolExecutor(CALLERS) as threads:
        list(threads.map(call, range(CALLERS)))
    assert len(triton.journal("slow")) >= CALLERS - len(gates)


def test_200_callers_share_a_pool_and_some_cancel(load, daemon, triton):
    pool = load("slow").make("pool", size=POOL_SIZE)

    @contextlib.contextmanager
    def borrow(inputs):
        with contextlib.closing(pool.make("acquire")) as lease:
            lease.call("write", inputs=inputs)
            yield lambda options: lease.start("run", options=options)

    run_callers(triton, borrow)
    # A slot whose last results are still referred to gets other memory, and its own goes when idle.
    wait_until(lambda: len(daemon.files()) <= POOL_SIZE, "the pool to hold no more than its size")
    for number in range(POOL_SIZE):  # None was lost to a cancellation.
        assert_echo(pool.make("acquire").run(four(number)), number)


def test_200_callers_share_a_model_and_some_cancel(load, triton):
    model = load("slow")

    @contextlib.contextmanager
    def borrow(inputs):
        yield lambda options: model.start("infer", inputs=inputs, options=options)

    run_callers(triton, borrow)
