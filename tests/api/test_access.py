"""The uid is the trust boundary. These tests take on real uids, and so need root."""

import os
import stat
from pathlib import Path

import pytest

from api.client import refused
from api.routes import lane_only
from api.users import ADMINS, ALICE, BOB, CLIENTS, DAEMON_USER, TRITON_USER, acting_as, needs_root

MODELS = ["running_sums"]
pytestmark = needs_root


def can_open(uid, path, flags):
    with acting_as(uid, groups=(CLIENTS, DAEMON_USER)):
        try:
            os.close(os.open(path, flags))
        except PermissionError:
            return False
    return True


@pytest.fixture
def daemon(make_daemon):
    """An unprivileged daemon, whose sockets an operator has given to the group CLIENTS."""
    config = {"admin_group": ADMINS, "upstream": {"user": TRITON_USER}}
    daemon = make_daemon(http=True, uid=DAEMON_USER, config=config)
    for path in daemon.socket, daemon.lane:
        os.chown(path, -1, CLIENTS)
    return daemon


@pytest.fixture
def login(connect, daemon):
    # gRPC imports parts of itself on first use, from where another uid may not be able to read.
    connect(daemon, session=False).status()

    def login(uid, **groups):
        with acting_as(uid, **groups):
            return connect(daemon, str(uid))

    return login


@lane_only
def test_the_daemon_listens_on_two_unix_sockets_for_its_user_and_group(connect, daemon):
    for path in daemon.socket, daemon.lane:
        assert stat.filemode(os.stat(path).st_mode) == "srw-rw----"
    with pytest.raises(PermissionError), acting_as(ALICE, groups=()):
        connect(daemon)

    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for it in tables if it.exists() for line in it.read_text().splitlines()]
    listening = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    assert listening
    assert not listening & set(daemon.descriptors())


def test_only_its_client_and_triton_can_open_a_lease(login):
    alice = login(ALICE)
    with acting_as(ALICE):
        lease = alice.lease()
    alice.assert_works(lease)
    assert can_open(TRITON_USER, lease.path, os.O_RDWR)
    assert not can_open(BOB, lease.path, os.O_RDONLY)
    assert not can_open(BOB, lease.path, os.O_WRONLY)


def test_a_token_is_of_no_use_to_another_uid(login):
    alice, bob = login(ALICE), login(BOB)
    lease = alice.lease()
    with refused("SESSION_UNKNOWN"):
        bob.call("Read", session=alice.token, slice=lease.slice())
    with refused("SESSION_UNKNOWN"):
        bob.infer("echo", **lease.io(1), session=alice.token)
    alice.assert_works(lease)


def test_status_shows_a_user_their_own_and_an_administrator_all(login):
    alice, bob = login(ALICE), login(BOB)
    hers, his = alice.lease(), bob.lease()
    status = alice.status()
    assert [session.uid for session in status.sessions] == [ALICE]
    assert [lease.id for lease in status.leases] == [hers.id]
    assert [lease.id for lease in login(DAEMON_USER).status().leases] == [hers.id, his.id]


def test_only_administrators_change_the_server(login, triton):
    alice = login(ALICE)
    for method in "LoadModel", "UnloadModel", "UpdateTraceSettings":
        with refused("PERMISSION_DENIED"):
            alice.call(method, model="echo")
    assert triton.is_loaded("echo")
    assert alice.call("GetTraceSettings").settings
    assert alice.call("ListModels").models

    root, owner = login(0), login(DAEMON_USER)
    for admin in root, owner, login(BOB, groups=(CLIENTS, ADMINS)), login(BOB, gid=ADMINS):
        admin.call("UnloadModel", model="identity_int8")
        admin.call("LoadModel", model="identity_int8")
        assert triton.is_loaded("identity_int8")


def test_a_shared_sequence_belongs_to_its_uid(login):
    alice, bob = login(ALICE), login(BOB)
    step = {"model": "running_sums", "sequence": {"id": 77, "shared": True}}
    alice.infer(**step, inputs={"INPUT0": [1]}, sequence_start=True)
    with refused("SEQUENCE_IN_USE"):
        bob.infer(**step, inputs={"INPUT0": [100]}, sequence_start=True)
    with refused("SEQUENCE_NOT_STARTED"):
        bob.infer(**step, inputs={"INPUT0": [100]})
    bob.call("EndSequence", **step)
    assert alice.infer(**step, inputs={"INPUT0": [2]}, sequence_end=True)["OUTPUT0"].item() == 3


def test_identities_are_not_mixed_up_as_connections_come_and_go(login):
    for uid in (ALICE, BOB) * 20:
        client = login(uid)
        assert client.session_status().uid == uid
        client.close()
