"""What happens between two daemons, or before an adopted lease's fence, is not lost on a client."""

import signal
import subprocess

import pytest

from api.client import MIB, refused
from api.routes import lane_only

pytestmark = lane_only
MODELS = ["slow"]


def restart_under_a_request(daemon, connect, gate):
    earlier = connect(daemon)
    lease = earlier.lease()
    earlier.hold(gate, "slow", **lease.io(1))
    daemon.restart()
    return connect(daemon, session=False).resume(earlier), lease


def test_requests_that_gave_up_on_a_fence_are_not_kept(daemon, connect, gate):
    client, lease = restart_under_a_request(daemon, connect, gate)
    before = daemon.resident_bytes()
    for _ in range(30):
        with refused("TIMEOUT"):
            client.infer("echo", **lease.io(2, 256), parameters={"p": "x" * 8 * MIB}, timeout_us=1)
    assert daemon.resident_bytes() - before < 120 * MIB


def test_a_cancelled_write_does_not_land_after_the_fence(daemon, connect, gate):
    client, lease = restart_under_a_request(daemon, connect, gate)
    write = client.start("Write", lease_id=lease.id, offset=1024, data=b"old")
    write.cancel()
    with refused("CANCELLED"):
        write.result()
    lease.memory[1024:1027] = b"new"

    gate.open()
    client.assert_works(lease)

    assert lease.memory[1024:1027] == b"new"


def test_reading_an_adopted_lease_says_that_it_needs_triton(make_triton, make_daemon, connect):
    daemon = make_daemon(make_triton(start=False))
    earlier = connect(daemon)
    lease = earlier.lease()
    daemon.restart()
    with refused("UPSTREAM_UNAVAILABLE"):
        connect(daemon, session=False).resume(earlier).call("Read", slice=lease.slice())


def test_a_session_that_was_revoked_meanwhile_is_told_so(daemon, connect):
    earlier = connect(daemon)
    daemon.restart()
    connect(daemon, session=False).call("Revoke", session_id=earlier.opened.session_id)
    with refused("REVOKED"):
        connect(daemon, session=False).resume(earlier)


def test_a_lease_that_was_lost_meanwhile_is_no_survivor(daemon, connect):
    earlier = connect(daemon)
    lease = earlier.lease()
    daemon.restart()
    lease.path.write_bytes(b"")
    with refused("LEASE_LOST"):
        connect(daemon, session=False).call("Write", session=earlier.token, lease_id=lease.id)

    client = connect(daemon, session=False).resume(earlier)

    assert not client.opened.lease_ids
    assert next(client.events).leases_lost.lease_ids == [lease.id]


def test_hanging_up_on_a_daemon_that_hands_over_keeps_the_session(daemon, connect):
    # The daemon waits a while for this one to read its answer.
    neighbour = connect(daemon)
    neighbour.start("Read", slice=neighbour.lease(8 * MIB).slice())
    client = connect(daemon)
    lease = client.lease()
    client.start("Ready", model="absent", wait_us=500_000)

    daemon.send_signal(signal.SIGUSR2)
    with pytest.raises(BrokenPipeError):
        while True:
            client.status()
    client.wire.close()

    assert daemon.wait() == 0
    assert lease.path.exists()
    daemon.start()


def test_an_adopted_lease_is_opened_to_a_new_upstream_user(daemon, connect):
    lease = connect(daemon).lease()
    daemon.hand_over()
    daemon.arguments += ["--upstream-user", "54321"]
    daemon.start()
    acl = subprocess.check_output(["getfacl", "--numeric", "-p", lease.path], text=True)
    assert "user:54321:rw-" in acl


def test_a_sequence_whose_start_broke_is_still_lost(make_triton, make_daemon, connect):
    triton = make_triton(["running_sum"])
    daemon = make_daemon(triton)
    earlier = connect(daemon)
    step = {"model": "running_sum", "inputs": {"INPUT0": [1]}, "sequence": {"id": 7}}
    start = earlier.hold(triton.gate(), sequence_start=True, **step)
    triton.restart()
    with refused("UPSTREAM_UNAVAILABLE"):
        start.result()
    triton.load("running_sum")
    daemon.restart()

    client = connect(daemon, session=False).resume(earlier)

    assert client.infer(sequence_start=True, sequence_end=True, **step)["OUTPUT0"].item() == 1
