"""A client outlives Triton and the daemon."""

import signal

import pytest

from conformance.driver import Failure, refused
from conformance.tensors import four, ints, same
from support import wait_until


def assert_echoes(infer, value):
    assert same(infer(four(value))["OUTPUT0"], ints(*[value] * 4))


def session_ids(daemon):
    return [session["id"] for session in daemon.status()["sessions"]]


def end(daemon, number, model):
    """Returns once the client holds calls back. One made before it has noticed may rightly fail."""

    def holds_calls_back():
        with pytest.raises(Failure) as caught:
            model.infer(four(0), timeout_ms=50)
        return (caught.value.reason, caught.value.outcome) == ("TIMEOUT", "NOT_RUN")

    daemon.end(number)
    wait_until(holds_calls_back, "a call to time out unsent, for want of a daemon", timeout=20)


def test_leases_outlive_triton(connect, make_triton, make_daemon):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=True)
    model = connect(daemon).model("echo")
    lease = model.make("lease", shapes={"INPUT0": [4], "OUTPUT0": [4]})
    assert_echoes(lease.run, 1)

    triton.kill()
    with refused("UPSTREAM_UNAVAILABLE", retryable=True):
        lease.run(four(2))
    triton.start()
    daemon.wait_for_upstream()
    assert same(lease.run()["OUTPUT0"], ints(2, 2, 2, 2))
    assert_echoes(model.infer, 3)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR2], ids=["kill", "hand_over"])
def test_the_session_is_resumed(load, daemon, number):
    model = load("slow")
    lease, pool = model.make("lease"), model.make("pool", size=1)
    lease.call("write", inputs=four(1))
    sequence = load("running_sums").make("sequence")
    assert sequence.step(10) == 10
    before = session_ids(daemon)

    for total in (20, 30):
        end(daemon, number, model)
        daemon.start()
        assert same(lease.run()["OUTPUT0"], ints(1, 1, 1, 1))
        assert sequence.step(10) == total
    assert_echoes(pool.make("acquire").run, 2)
    assert_echoes(model.infer, 3)
    assert session_ids(daemon) == before


def test_after_a_stop_there_is_a_new_session_without_what_the_old_one_held(load, daemon):
    model = load("slow")
    lease, sequence = model.make("lease"), load("running_sums").make("sequence")
    assert_echoes(model.infer, 1)
    sequence.step(1)

    end(daemon, signal.SIGTERM, model)
    daemon.start()
    assert_echoes(model.infer, 2)
    with refused("LEASE_LOST"):
        lease.run(four(3))
    with refused("SEQUENCE_LOST"):
        sequence.step(1)
    lease.close()
    assert_echoes(model.make("lease").run, 4)


def test_a_call_waits_for_the_next_daemon(load, daemon):
    model = load("slow")
    lease = model.make("lease")
    lease.call("write", inputs=four(1))
    end(daemon, signal.SIGKILL, model)
    with refused("TIMEOUT", outcome="NOT_RUN"):
        lease.run(timeout_ms=100)
    waiting = lease.start("run")
    daemon.start()
    assert same(waiting.outputs()["OUTPUT0"], ints(1, 1, 1, 1))


def test_a_call_in_flight_fails_and_is_never_sent_again(load, daemon, triton):
    lease, gate = load("slow").make("lease"), triton.gate()
    lease.call("write", inputs=four(1))
    in_flight = lease.start("run", options={"parameters": gate.parameters})
    gate.wait_for_arrival()

    daemon.restart(signal.SIGKILL)
    with refused("DAEMON_UNAVAILABLE", outcome="UNKNOWN", retryable=True):
        in_flight.reply()
    gate.open()
    assert_echoes(lease.run, 2)
    assert [entry["inputs"]["INPUT0"][0] for entry in triton.journal("slow")] == [1, 2]
