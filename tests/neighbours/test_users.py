"""What users and administrators can do to each other, under a daemon that has no privileges."""

import errno
import os
import socket
import subprocess

import pytest

from api.client import refused
from api.routes import lane_only
from api.users import ADMINS, ALICE, BOB, CLIENTS, DAEMON_USER, acting_as, needs_root
from support import wait_until
from support.process import as_user

MODELS = ["slow", "running_sum"]
pytestmark = needs_root


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(http=True, uid=DAEMON_USER, config={"admin_group": ADMINS})


@pytest.fixture
def alice(login, daemon):
    return login(daemon, ALICE, "alice")


@pytest.fixture
def bob(login, daemon):
    return login(daemon, BOB, "bob")


@pytest.fixture
def admin(login, daemon):
    return login(daemon, BOB, groups=(CLIENTS, ADMINS), session=False)


def test_another_users_lease_cannot_be_named_or_told_from_none(alice, bob):
    lease = alice.lease()
    attempts = [
        lambda: bob.call("Read", slice=lease.slice()),
        lambda: bob.call("Write", lease_id=lease.id, data=b"x"),
        lambda: bob.call("Release", lease_id=lease.id),
        lambda: bob.infer("echo", inputs=[lease.put("INPUT0", [1])]),
        lambda: bob.infer("echo", {"INPUT0": [1]}, [lease.room("OUTPUT0")]),
    ]

    def answers():
        for attempt in attempts:
            with refused("LEASE_UNKNOWN") as error:
                attempt()
            yield error

    while_held = list(answers())
    alice.assert_works(lease)
    alice.call("Release", lease_id=lease.id)
    assert list(answers()) == while_held


def test_another_users_session_cannot_be_listed_or_resumed(alice, bob, admin):
    lease = alice.lease()
    for secret in "alice", lease.path.name:
        assert secret not in str(bob.status())
        assert secret in str(admin.status())
    with refused("SESSION_UNKNOWN"):
        next(bob.start("OpenSession", resume=alice.token))
    alice.assert_works(lease)


@lane_only
def test_another_users_file_cannot_be_damaged(alice):
    lease = alice.lease()
    for damage in os.unlink, lambda path: os.truncate(path, 0), lambda path: os.chmod(path, 0o666):
        with pytest.raises(PermissionError), acting_as(BOB):
            damage(lease.path)
    alice.assert_works(lease)


@lane_only
def test_a_user_outside_the_sockets_group_can_reach_neither_socket(alice, daemon):
    for path in daemon.socket, daemon.lane:
        with socket.socket(socket.AF_UNIX) as outsider, acting_as(BOB, groups=()):
            assert outsider.connect_ex(path) == errno.EACCES
    alice.assert_works()


def test_only_administrators_revoke(alice, bob):
    lease = alice.lease()
    targets = {"lease_id": lease.id}, {"session_id": alice.opened.session_id}, {"lease_id": 10**6}
    for user in alice, bob:
        for target in targets:
            with refused("PERMISSION_DENIED"):
                user.call("Revoke", **target)
    alice.assert_works(lease)


def test_a_revoked_lease_is_lost_and_its_memory_freed(alice, admin, daemon):
    revoked, kept = alice.lease(), alice.lease()
    alice.assert_works(revoked)
    admin.call("Revoke", lease_id=revoked.id)

    assert list(next(alice.events).leases_lost.lease_ids) == [revoked.id]
    with refused("LEASE_LOST", "revoked"):
        alice.infer("echo", **revoked.io(1))
    alice.assert_works(kept)
    # A hoarder never calls Release, so the room must come back without it.
    wait_until(lambda: daemon.files() == [kept.path] and len(daemon.registrations()) == 1)
    wait_until(lambda: alice.session_status().held_bytes == kept.info.byte_size)
    alice.release(revoked)


@lane_only
def test_a_lease_revoked_in_flight_stays_until_triton_is_done(alice, admin, daemon, gate):
    lease = alice.lease()
    call = alice.hold(gate, "slow", **lease.io(7))
    admin.call("Revoke", lease_id=lease.id)
    assert next(alice.events).HasField("leases_lost")
    assert (daemon.files(), len(daemon.registrations())) == ([lease.path], 1)
    gate.open()
    call.result()
    assert lease.holds_output(7)
    wait_until(lambda: not daemon.files() and not daemon.registrations())


def test_a_revoked_session_loses_everything(alice, bob, admin, daemon, gate):
    start = {"sequence": {"id": 1}, "sequence_start": True}
    alice.infer("running_sum", {"INPUT0": [5]}, **start)
    call = alice.hold(gate, "slow", **alice.lease().io(1))
    admin.call("Revoke", session_id=alice.opened.session_id)

    with refused("REVOKED"):
        next(alice.events)
    with refused("REVOKED") as error:
        call.result()
    assert not error.settled
    with refused("SESSION_UNKNOWN"):
        alice.lease()
    with refused("SESSION_UNKNOWN"):
        next(alice.start("OpenSession", resume=alice.token))

    gate.open()
    # The model has one slot, which Alice's sequence held.
    assert bob.infer("running_sum", {"INPUT0": [2]}, **start)["OUTPUT0"].item() == 2
    bob.close()
    daemon.wait_until_empty()


def test_revoking_what_is_not_there_says_so(admin):
    with refused("LEASE_UNKNOWN", 404):
        admin.call("Revoke", lease_id=404)
    with refused("SESSION_UNKNOWN", 404):
        admin.call("Revoke", session_id=404)
    with refused("INVALID_REQUEST"):
        admin.call("Revoke")


@lane_only
def test_the_command_revokes_for_administrators_only(alice, daemon):
    def revoke(*arguments, groups=(CLIENTS, ADMINS)):
        command = [*as_user(BOB, groups), daemon.binary, "revoke", "--socket", daemon.socket]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
        return done.returncode, done.stdout or done.stderr

    lease, session = alice.lease(), alice.opened.session_id
    status, complaint = revoke("--lease", str(lease.id), groups=(CLIENTS,))
    assert (status, "admin" in complaint) == (1, True)
    status, complaint = revoke("--session", "alice")
    assert (status, "'alice' is not the number of a session" in complaint) == (1, True)
    assert revoke("--lease", "404")[0] == 1
    alice.assert_works(lease)

    assert revoke("--lease", str(lease.id)) == (0, f"revoked lease {lease.id}\n")
    assert list(next(alice.events).leases_lost.lease_ids) == [lease.id]
    assert revoke("--session", f"#{session}") == (0, f"revoked session {session}\n")
    with refused("REVOKED"):
        next(alice.events)
