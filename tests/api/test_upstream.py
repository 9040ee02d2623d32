"""Triton is late, restarts, or is not what it should be."""

import contextlib
import resource
import signal

import pytest

from api.client import SECOND_US, refused
from api.routes import both_ports, every_route, lane_only
from support import DEADLINE, wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

ONE = {"INPUT0": [1]}


def wait_for_triton(client):
    assert client.call("Ready", model="echo", wait_us=int(DEADLINE * SECOND_US)).ready


@contextlib.contextmanager
def out_of_descriptors(process):
    """The process keeps the connections that it has, and can open no file."""
    limits = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, limits)


def test_the_daemon_may_start_before_triton(make_triton, make_daemon, connect):
    triton = make_triton(["echo"], start=False)
    daemon = make_daemon(triton, http=True)
    client = connect(daemon)
    lease = client.lease()

    upstream = client.status().upstream
    assert not upstream.ready
    for wait_us in 0, 50_000:
        answer = client.call("Ready", wait_us=wait_us)
        assert (answer.ready, answer.obstacle.reason) == (False, pb.REASON_UPSTREAM_UNAVAILABLE)
    assert client.status().upstream.problem
    with refused("UPSTREAM_UNAVAILABLE", triton.grpc_address) as error:
        client.infer("echo", **lease.io(1))
    assert (error.outcome, error.settled, error.retryable) == (pb.OUTCOME_NOT_RUN, True, True)
    for method in "ListModels", "GetModelStatistics", "GetTraceSettings":
        with refused("UPSTREAM_UNAVAILABLE"):
            client.call(method)

    waiting = client.start("Ready", model="echo", wait_us=int(DEADLINE * SECOND_US))
    triton.start()
    assert waiting.result().ready
    client.assert_works(lease)
    daemon.wait_for_upstream()


@both_ports
def test_leases_and_their_bytes_outlive_triton(make_triton, make_daemon, connect, http):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=http)
    client = connect(daemon)
    kept, released = client.lease(), client.lease()
    client.infer("echo", **kept.io(7))
    client.assert_works(released)
    old_names = set(daemon.registrations())

    triton.kill()
    wait_until(lambda: not client.status().upstream.ready)
    client.release(released)
    triton.start()
    wait_for_triton(client)

    assert kept.holds_output(7)
    client.assert_works(kept)
    wait_until(lambda: daemon.files() == [kept.path])
    (new_name,) = daemon.registrations()
    assert new_name not in old_names
    daemon.wait_for_upstream()


@both_ports
def test_a_request_that_dies_with_triton_is_never_resent(make_triton, make_daemon, connect, http):
    triton = make_triton(["echo", "slow"])
    client = connect(make_daemon(triton, http=http))
    lease = client.lease()
    gate = triton.gate()
    call = client.hold(gate, "slow", **lease.io(1), number=1)
    triton.kill()

    with refused("UPSTREAM_UNAVAILABLE") as error:
        call.result()
    assert error.outcome == pb.OUTCOME_UNKNOWN
    triton.start()
    client.call("Settle", number=1)
    wait_for_triton(client)
    client.assert_works(lease)
    assert gate.arrivals == 1


@both_ports
@pytest.mark.parametrize("meanwhile", [False, True])
def test_a_lease_outlives_a_triton_that_dies_registering_it(
    make_triton, make_daemon, connect, http, meanwhile
):
    triton = make_triton(["echo"])
    client = connect(make_daemon(triton, http=http))
    triton.send_signal(signal.SIGSTOP)
    call = client.start("Lease", byte_size=4096, register_meanwhile=meanwhile)
    wait_until(lambda: [it.registration for it in client.status().leases] == ["registering"])
    triton.kill()

    lease = client.map(call.result().leases[0])
    triton.start()
    wait_for_triton(client)
    client.assert_works(lease)


@lane_only
def test_a_lease_that_triton_refuses_after_its_grant_fails_alone(make_triton, make_daemon, connect):
    triton = make_triton(["echo"])
    # HTTP's connections come and go, and this Triton will accept no new one.
    client = connect(make_daemon(triton, http=False))
    sound = client.lease()
    with out_of_descriptors(triton):
        granted = client.call("Lease", byte_size=4096, register_meanwhile=True)
        lease = client.map(granted.leases[0])
        with refused("REGISTRATION_FAILED") as error:
            client.infer("echo", **lease.io(1))

    assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
    client.assert_works(sound)
    client.assert_works(lease)


@both_ports
def test_a_lease_that_is_deleted_before_triton_opens_it_is_lost_alone(client, daemon, triton):
    sound = client.lease()
    client.assert_works(sound)
    triton.send_signal(signal.SIGSTOP)
    try:
        granted = client.call("Lease", byte_size=4096, register_meanwhile=True)
        lease = client.map(granted.leases[0])
        waiting = client.start_infer("echo", **lease.io(1))
        wait_until(lambda: client.lease_status(lease).pins > 0)
        assert client.lease_status(lease).registration == "registering"
        lease.path.unlink()
    finally:
        triton.send_signal(signal.SIGCONT)

    with refused("LEASE_LOST", "deleted") as error:
        client.finish(waiting)
    assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
    client.assert_works(sound)
    client.release(lease)
    wait_until(lambda: daemon.files() == [sound.path] and len(client.status().leases) == 1)


@lane_only
def test_a_restart_of_triton_loses_sequences_and_breaks_streams(make_triton, make_daemon, connect):
    triton = make_triton(["echo", "sees_text_id", "repeat"])
    client = connect(make_daemon(triton, http=True))
    step = {"model": "sees_text_id", "inputs": ONE, "sequence": {"text_id": "a"}}
    client.infer(**step, sequence_start=True)
    stream = client.stream("repeat", {"COUNT": [-1]})
    next(stream)

    triton.models.remove("repeat")
    triton.restart()
    with refused("UPSTREAM_UNAVAILABLE"):
        list(stream)
    wait_for_triton(client)
    with refused("SEQUENCE_LOST"):
        client.infer(**step)


@every_route
def test_leases_outlive_a_neighbours_unregister_all(make_triton, make_daemon, connect, http):
    triton = make_triton(["echo"])
    client = connect(make_daemon(triton, http=http))
    leases = client.lease(), client.lease()
    for _ in range(3):
        for lease in leases:
            client.assert_works(lease)
        triton.unregister_all()
    client.assert_works(leases[0])


@both_ports
def test_a_hung_triton_holds_up_only_what_needs_it(make_triton, make_daemon, connect, http):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=http)
    client = connect(daemon)
    kept, released = client.lease(), client.lease()
    client.assert_works(kept)

    triton.send_signal(signal.SIGSTOP)
    try:
        with refused("TIMEOUT"):
            client.infer("echo", **kept.io(1), number=1, timeout_us=50_000)
        with refused("TIMEOUT"):
            client.call("ListModels", timeout_us=50_000)
        client.release(released)
        assert connect(daemon).session_status()
    finally:
        triton.send_signal(signal.SIGCONT)

    client.call("Settle", number=1)
    wait_for_triton(client)
    client.assert_works(kept)
    wait_until(lambda: daemon.files() == [kept.path])


@lane_only
def test_an_idle_daemon_does_not_delay_tritons_stop(make_triton, make_daemon, connect):
    triton = make_triton(["echo"])
    client = connect(make_daemon(triton, http=True))
    client.assert_works()
    list(client.stream("echo", ONE))
    # Triton exits with 1 if a connection outlasts its patience.
    assert triton.stop() == 0


@lane_only
@pytest.mark.parametrize("port", ["another Triton's", "closed", "gRPC"])
def test_an_http_port_that_is_not_this_tritons_is_not_used(
    triton, make_triton, make_daemon, connect, port
):
    stranger = make_triton(["echo"], start=port == "another Triton's")
    address = triton.grpc_address if port == "gRPC" else stranger.http_address
    client = connect(make_daemon(http=address))
    wait_until(lambda: client.status().upstream.http_problem)
    client.assert_works()
    client.infer("echo", ONE)

    status = client.status()
    assert (status.upstream.http_address, status.upstream.http_in_use) == (address, False)
    assert (status.counters.grpc_requests, status.counters.http_requests) == (2, 0)


@lane_only
def test_the_http_port_given_for_grpc_is_a_problem_in_status(triton, make_daemon, connect):
    client = connect(make_daemon(triton.http_address))
    assert not client.call("Ready").ready
    wait_until(lambda: client.status().upstream.problem)
    with refused("UPSTREAM_UNAVAILABLE"):
        client.infer("echo", ONE)
