import os

import pytest

from api.client import KIB, find, refused
from api.routes import every_route
from api.tensors import assert_same
from support import wait_until

MODELS = ["slow"]


def test_sessions_have_tokens_and_numbers_of_their_own(client, other):
    assert len(client.token) >= 16
    assert client.token != other.token
    assert 0 != client.opened.session_id != other.opened.session_id
    assert client.opened.daemon_version == client.status().version != ""


def test_status_shows_who_holds_what(client, other, daemon, triton):
    lease = client.lease(64 * KIB)
    client.assert_works(lease)
    status = other.status()

    assert status.pid == daemon.pid
    assert (status.upstream.address, status.upstream.ready) == (triton.grpc_address, True)
    assert status.upstream.version == triton.call("")["version"]
    session = find(status.sessions, client.opened.session_id)
    assert (session.name, session.pid, session.uid) == ("client", os.getpid(), os.geteuid())
    assert (session.leases, session.held_bytes, session.in_flight) == (1, 64 * KIB, 0)
    assert (session.calls, session.ended) == (2, False)
    (shown,) = status.leases
    assert (shown.id, shown.session_id, shown.path) == (lease.id, session.id, str(lease.path))
    assert (shown.state, shown.registration, shown.memory) == ("leased", "ready", "host")
    assert (shown.byte_size, shown.pins) == (64 * KIB, 0)
    assert (status.memory[0].name, status.memory[0].leased_bytes) == ("host", 64 * KIB)


def test_ages_grow_and_a_call_ends_idleness(client):
    lease = client.lease()
    wait_until(lambda: client.session_status().idle_ms >= 50)
    client.call("Read", slice=lease.slice())
    session = client.session_status()
    assert session.age_ms - session.idle_ms >= 49
    assert client.lease_status(lease).age_ms >= 49


def test_the_token_is_in_neither_status_nor_log(make_daemon, connect):
    daemon = make_daemon(config={"log_level": "debug"})
    client = connect(daemon)
    client.assert_works()
    with refused("SESSION_UNKNOWN") as error:
        client.call("Lease", session=client.token + "x", byte_size=1)
    assert client.token not in f"{client.status()} {daemon.log()} {error}"


def test_a_name_stays_text(connect, daemon):
    name = 'cam "é"\n\x1b[2Jforged line {}'
    client = connect(daemon, name)
    client.lease()
    assert daemon.status()["sessions"][0]["name"] == name
    client.close()
    daemon.wait_until_empty()
    assert "\x1b[2J" not in daemon.log()
    assert "\nforged line" not in daemon.log()


def test_a_name_beyond_the_limit_is_refused(connect, daemon):
    assert connect(daemon, "n" * 1024).token
    with refused("LIMIT_EXCEEDED"):
        connect(daemon, "n" * 1025)


@pytest.mark.parametrize("ending", ["stream cancelled", "connection closed"])
def test_a_session_that_ends_gives_everything_back(client, connect, daemon, ending):
    client.assert_works()
    client.lease()
    assert len(daemon.files()) == 2

    if ending == "stream cancelled":
        client.events.cancel()
    else:
        client.wire.close()

    daemon.wait_until_empty()
    with refused("SESSION_UNKNOWN"):
        connect(daemon, session=False).call("Lease", session=client.token, byte_size=1)


def test_a_session_ends_alone_though_others_share_its_connection(client):
    lease = client.lease()
    second = client.start("OpenSession")
    opened = next(second).opened
    client.call("Lease", session=opened.session, byte_size=1)
    second.cancel()
    wait_until(lambda: len(client.status().sessions) == 1)
    client.assert_works(lease)


@pytest.mark.parametrize("second_framing", ["grpc", "lane"])
def test_a_token_works_on_any_connection(client, connect, daemon, second_framing):
    second = connect(daemon, framing=second_framing, session=False)
    second.token = client.token
    lease = second.lease()
    second.assert_works(lease)
    second.close()
    client.assert_works(client.map(lease.info))


@every_route
def test_inline_inference_needs_no_session(connect, daemon):
    client = connect(daemon, session=False)
    assert_same(client.infer("echo", {"INPUT0": [1, 2]})["OUTPUT0"], [1, 2])
    assert not client.status().sessions


@every_route
def test_a_session_that_ends_answers_its_callers_and_waits_for_triton(client, daemon, gate):
    lease = client.lease()
    call = client.hold(gate, "slow", **lease.io(1))
    client.events.cancel()

    with refused("CANCELLED") as error:
        call.result()
    assert not error.settled
    assert client.session_status().ended
    assert client.lease_status(lease).state == "draining"
    assert len(daemon.registrations()) == 1

    gate.open()
    daemon.wait_until_empty()
