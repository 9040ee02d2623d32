"""A client outlives Triton and the daemon."""

import concurrent.futures
import contextlib
import signal

import pytest

from conformance.checks import assert_echoes, of_session
from conformance.driver import Failure, Handle, refused
from conformance.tensors import four, ints, same
from support import wait_until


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
    assert_echoes(lease.run, four(1))

    triton.kill()
    with refused("UPSTREAM_UNAVAILABLE", retryable=True):
        lease.run(four(2))
    triton.start()
    daemon.wait_for_upstream()
    assert same(lease.run()["OUTPUT0"], ints(2, 2, 2, 2))
    assert_echoes(model.infer, four(3))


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
    assert_echoes(pool.make("acquire").run, four(2))
    assert_echoes(model.infer, four(3))
    assert session_ids(daemon) == before


def test_after_a_stop_there_is_a_new_session_without_what_the_old_one_held(load, daemon):
    model, sums = load("slow"), load("running_sums")
    lease, sequence, unbegun = model.make("lease"), sums.make("sequence"), sums.make("sequence")
    assert_echoes(model.infer, four(1))
    sequence.step(1)

    end(daemon, signal.SIGTERM, model)
    daemon.start()
    assert_echoes(model.infer, four(2))
    with refused("LEASE_LOST"):
        lease.run(four(3))
    with refused("SEQUENCE_LOST"):
        sequence.step(1)
    assert unbegun.step(9) == 9
    lease.close()
    assert_echoes(model.make("lease").run, four(4))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "stop"])
def test_a_shared_sequence_is_not_lost_with_a_daemon(load, daemon, number):
    model, sums = load("slow"), load("running_sums")
    first, second = (sums.make("sequence", sequence_id=5, shared=True) for _ in range(2))
    assert first.step(1) == 1
    end(daemon, number, model)
    daemon.start()
    assert_echoes(model.infer, four(1))
    # A stop may have ended it, so it is restarted.
    assert [second.step(10), first.step(1, end=True)] == [10, 11]


def test_a_shared_sequence_forgets_a_step_in_doubt_with_its_session(load, daemon, triton):
    model, sums, gate = load("slow"), load("running_sums"), triton.gate()
    first, second = (sums.make("sequence", sequence_id=6, shared=True) for _ in range(2))
    first.step(1)
    options = {"parameters": gate.parameters}
    in_doubt = first.start("step", inputs={"INPUT0": ints(1)}, options=options)
    gate.wait_for_arrival()
    daemon.restart(signal.SIGKILL)
    with refused("DAEMON_UNAVAILABLE", outcome="UNKNOWN"):
        in_doubt.reply()
    gate.open()
    end(daemon, signal.SIGTERM, model)
    daemon.start()
    for _ in range(20):  # So that no new step has the number of the old one.
        assert_echoes(model.infer, four(1))
    assert [second.step(10), first.step(1, end=True)] == [10, 11]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR2], ids=["kill", "hand_over"])
def test_the_end_of_a_shared_sequence_is_sent_again(language, connect, make_daemon, triton, number):
    if language not in ("python", "cpp", "rust"):
        pytest.skip("only a last step ends a shared sequence in this library")
    triton.load("running_sums")
    daemon, gate = make_daemon(config={"shutdown_timeout": "100ms"}), triton.gate()
    sums = connect(daemon).model("running_sums")
    first = sums.make("sequence", sequence_id=7, shared=True)
    first.step(1)
    other = sums.make("sequence", sequence_id=7, shared=True, start=False)
    other.start("step", inputs={"INPUT0": ints(1)}, options={"parameters": gate.parameters})
    gate.wait_for_arrival()
    calls = of_session(daemon, "calls")
    ending = first.start("end")
    wait_until(lambda: of_session(daemon, "calls") > calls, "the end to wait behind the step")
    daemon.restart(number)
    gate.open()
    ending.reply()
    assert triton.journal("running_sums")[-1]["end"]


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
    assert_echoes(lease.run, four(2))
    assert [entry["inputs"]["INPUT0"][0] for entry in triton.journal("slow")] == [1, 2]


def test_a_pool_replaces_the_leases_that_a_stop_took(load, daemon):
    model = load("slow")
    pool = model.make("pool", size=2)
    end(daemon, signal.SIGTERM, model)
    early = Handle(model.driver, "early")
    acquiring = pool.start("acquire", **{"as": early.name})
    daemon.start()
    acquiring.reply()
    assert_echoes(early.run, four(1))
    assert_echoes(pool.make("acquire").run, four(2))


def test_a_stream_waits_for_the_daemon_after_a_stop(load, daemon):
    model, inputs = load("repeat"), {"COUNT": ints(2)}
    assert len(list(model.make("stream", inputs=inputs).parts())) == 2
    end(daemon, signal.SIGTERM, load("slow"))
    stream = Handle(model.driver, "late")
    opening = model.start("stream", inputs=inputs, **{"as": stream.name})
    daemon.start()
    opening.reply()
    assert len(list(stream.parts())) == 2


def test_a_lease_whose_file_went_while_the_daemon_was_away_is_lost(load, daemon):
    model = load("slow")
    missing = model.make("lease")
    (file,) = daemon.files()
    kept = model.make("lease")
    end(daemon, signal.SIGKILL, model)
    file.unlink()
    daemon.start()
    assert_echoes(kept.run, four(1))
    with refused("LEASE_LOST"):
        missing.run(four(2))
    missing.close()
    assert_echoes(model.make("lease").run, four(3))


def test_a_sequence_closed_while_the_daemon_was_away_is_ended(load, daemon, triton):
    sequence = load("running_sums").make("sequence")
    sequence.step(1)
    before = session_ids(daemon)
    end(daemon, signal.SIGKILL, load("slow"))
    closing = sequence.start("close")
    concurrent.futures.wait([closing], timeout=0.1)  # It may wait for the next daemon.
    daemon.start()
    with contextlib.suppress(Failure):
        closing.reply()
    wait_until(lambda: triton.journal("running_sums")[-1]["end"], "the sequence to be ended")
    assert session_ids(daemon) == before


def test_closing_the_client_fails_the_calls_that_wait_for_a_daemon(client, load, daemon):
    model = load("slow")
    end(daemon, signal.SIGTERM, model)
    waiting = model.start("infer", inputs=four(1))
    assert concurrent.futures.wait([waiting], timeout=0.1).not_done
    client.close()
    with pytest.raises(Failure) as caught:
        waiting.reply()
    assert caught.value.reason != "DAEMON_UNAVAILABLE", "it waited until it gave up"
