"""Triton is down, hangs, or stops in good order. api/test_upstream.py has its plain restarts."""

import concurrent.futures
import contextlib
import signal
import time

import pytest

from api.client import MIB, SECOND_US, refused
from api.routes import both_ports
from api.tensors import assert_same
from api.unsettled import time_out
from api.wire import Refusal
from support import DEADLINE, wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["slow"]
ONE = {"INPUT0": [1] * 4}


@contextlib.contextmanager
def down(triton):
    triton.kill()
    yield
    triton.start()


@contextlib.contextmanager
def hung(triton):
    triton.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        triton.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("away", [down, hung])
def test_release_disconnect_status_and_hand_over_need_no_triton(
    make_triton, make_daemon, connect, away
):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=True)
    client, leaver = connect(daemon), connect(daemon, framing="grpc")
    kept, released, abandoned = client.lease(), client.lease(), leaver.lease()

    with away(triton):
        client.release(released)
        leaver.close()
        wait_until(
            lambda: [it.id for it in client.status().leases if it.state == "leased"] == [kept.id]
        )
        assert daemon.status()["pid"] == daemon.pid
        client.call("Write", lease_id=kept.id, data=b"still served")
        daemon.end(signal.SIGUSR2)
        daemon.start(wait_for_upstream=False)
        client = connect(daemon, session=False).resume(client)

    daemon.wait_for_upstream()
    assert kept.memory[:12] == b"still served"
    client.assert_works(kept)
    wait_until(lambda: daemon.files() == [kept.path] and len(daemon.registrations()) == 1)
    assert not client.lease_status(abandoned)


def test_what_was_given_up_while_triton_hung_goes_when_it_wakes(make_triton, make_daemon, connect):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=True)
    leaver = connect(daemon)
    lease = leaver.lease()
    leaver.assert_works(lease)

    with hung(triton):
        leaver.submit("echo", **lease.io(1))
        with contextlib.suppress(Refusal):
            leaver.call("Lease", byte_size=64, timeout_us=50_000)
        leaver.close()
        wait_until(lambda: daemon.status()["sessions"][0].get("ended"))
        assert {it["state"] for it in daemon.status()["leases"]} == {"draining"}
    daemon.wait_until_empty()


@both_ports
def test_at_a_kill_each_request_is_told_whether_it_may_have_run(
    make_triton, make_daemon, connect, http
):
    triton = make_triton(["echo", "slow"])
    config = {"models": {"slow": {"max_in_flight": 1}}}
    daemon = make_daemon(triton, http=http, config=config)
    client = connect(daemon)
    leases = client.lease(), client.lease()
    client.assert_works(leases[0])

    sent = client.hold(triton.gate(), "slow", **leases[0].io(1), number=1)
    queued = client.submit("slow", **leases[1].io(2), number=2)
    triton.kill()
    with refused("UPSTREAM_UNAVAILABLE") as error:
        sent.result()
    assert error.outcome == pb.OUTCOME_UNKNOWN
    with refused("UPSTREAM_UNAVAILABLE") as error:
        queued.result()
    assert error.retryable

    # No request asks for it, and yet the regions are registered again.
    triton.models.remove("slow")
    triton.start()
    wait_until(lambda: len(daemon.registrations()) == 2)
    for number, lease in enumerate(leases, 1):
        client.call("Settle", number=number)
        client.assert_works(lease)


@pytest.mark.parametrize("daemon_config", [{"limits": {"per_user": {"memory": "1MiB"}}}])
def test_a_model_that_never_answers_leaves_memory_draining_and_charged(
    client, daemon, connect, gate
):
    lease = client.lease(MIB)
    time_out(client, gate, lease, 1)
    client.close()
    other = connect(daemon)
    wait_until(lambda: other.status().sessions[0].ended)

    status = other.status()
    owner = status.sessions[0]
    assert (owner.name, owner.held_bytes, owner.in_flight) == ("client", MIB, 1)
    assert [(it.session_id, it.state) for it in status.leases] == [(owner.id, "draining")]
    assert (status.memory[0].leased_bytes, status.memory[0].draining_bytes) == (0, MIB)
    with refused("OUT_OF_MEMORY", "limits.per_user.memory"):
        other.lease()
    assert_same(other.infer("echo", ONE)["OUTPUT0"], [1] * 4)

    waiting = other.start("Lease", byte_size=MIB, wait_us=int(DEADLINE * SECOND_US))
    wait_until(lambda: other.status().memory[0].waiting)
    gate.open()
    assert waiting.result().leases


def test_a_busy_daemon_does_not_delay_tritons_stop(make_triton, make_daemon, connect):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=True)
    client, observer = connect(daemon), connect(daemon)
    lease = client.lease()

    def keep_asking():
        while triton.running:
            try:
                client.assert_works(lease)
                list(client.stream("echo", ONE))
            except Refusal as refusal:
                assert refusal.error.retryable or refusal.error.outcome == pb.OUTCOME_UNKNOWN
                if not refusal.error.settled:
                    return
                time.sleep(0.005)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        asking = threads.submit(keep_asking)
        wait_until(lambda: asking.done() or observer.sent_upstream() > 10)
        triton.send_signal(signal.SIGTERM)
        try:
            asking.result(DEADLINE)
        finally:
            # Triton exits with 1 if a connection outlasts its patience.
            assert triton.wait() == 0
