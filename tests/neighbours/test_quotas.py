"""Each quota holds in each scope, harms no one outside it, and says what it is."""

import re
import signal
import time

import pytest

from api.client import MIB, refused
from api.routes import lane_only
from api.tensors import assert_same
from api.users import ALICE, BOB, needs_root
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

MODELS = ["slow"]
pytestmark = needs_root

FOUR = {"INPUT0": [1] * 4}
# Who is refused once Alice's session "greedy" has used the scope up.
HELD_UP = {
    "total": {"sibling", "stranger"},
    "per_user": {"sibling"},
    f"users.{ALICE}": {"sibling"},
    "per_session": set(),
    "sessions.greedy": set(),
}


def limits(keys):
    """A configuration from paths such as "total.memory"."""
    config = {}
    for path, value in keys.items():
        *sections, key = ["limits", *path.split(".")]
        place = config
        for section in sections:
            place = place.setdefault(section, {})
        place[key] = value
    return config


class Leases:
    """Something to take. `three` is a limit that three of it fit, and a fourth does not."""

    key, three, reason, figures = "leases", 3, "QUOTA_EXCEEDED", ["3"]

    def __init__(self, gate):
        self.gate = gate

    def take(self, client):
        return client.lease(2 * MIB)

    def ask(self, client):
        self.take(client)

    def give_back(self, client, lease):
        client.release(lease)
        wait_until(lambda: not client.lease_status(lease))


class Memory(Leases):
    key, three, reason, figures = "memory", "7MiB", "OUT_OF_MEMORY", ["6 MiB", "7 MiB"]


class Requests(Leases):
    key = "requests"

    def take(self, client):
        return client.submit("slow", FOUR, parameters=self.gate.parameters)

    def ask(self, client):
        assert_same(client.infer("echo", FOUR)["OUTPUT0"], FOUR["INPUT0"])

    def give_back(self, client, call):
        self.gate.open()
        call.result()


@lane_only
@pytest.mark.parametrize("scope", HELD_UP)
@pytest.mark.parametrize("kind", [Memory, Leases, Requests])
def test_a_quota_holds_up_its_scope_alone_until_some_is_given_back(
    make_daemon, login, gate, kind, scope
):
    resource, key = kind(gate), f"{scope}.{kind.key}"
    daemon = make_daemon(config=limits({key: kind.three}))
    users = {"greedy": ALICE, "sibling": ALICE, "stranger": BOB}
    clients = {name: login(daemon, uid, name) for name, uid in users.items()}
    taken = [resource.take(clients["greedy"]) for _ in range(3)]

    for name, client in clients.items():
        if name == "greedy" or name in HELD_UP[scope]:
            with refused(kind.reason, f"limits.{key}") as error:
                resource.ask(client)
            assert error.retryable
            for figure in kind.figures:
                assert re.search(rf"\b{figure}\b", error.message)
            assert name != "stranger" or "greedy" not in error.message
        else:
            resource.ask(client)

    resource.give_back(clients["greedy"], taken[0])
    resource.ask(clients["greedy"])


@pytest.mark.parametrize("scope", ["total", "per_user", f"users.{ALICE}"])
def test_sessions_are_limited_and_one_that_ends_makes_room(make_daemon, login, scope):
    daemon = make_daemon(config=limits({f"{scope}.sessions": 2}))
    first, second = login(daemon, ALICE), login(daemon, ALICE)
    with refused("QUOTA_EXCEEDED", f"limits.{scope}.sessions", 2):
        login(daemon, ALICE)
    if scope == "total":
        with refused("QUOTA_EXCEEDED"):
            login(daemon, BOB)
    else:
        login(daemon, BOB).assert_works()
    assert daemon.run("status").returncode == 0

    first.close()
    wait_until(lambda: len(second.status().sessions) == 1)
    login(daemon, ALICE).assert_works()


@lane_only
@pytest.mark.parametrize(
    ("general", "special"), [("per_user", f"users.{ALICE}"), ("per_session", "sessions.special")]
)
def test_an_override_replaces_only_the_keys_that_it_sets(make_daemon, login, general, special):
    keys = {f"{general}.memory": "1MiB", f"{general}.leases": 1, f"{special}.memory": "8MiB"}
    daemon = make_daemon(config=limits(keys))
    favoured, ordinary = login(daemon, ALICE, "special"), login(daemon, BOB)
    favoured.lease(4 * MIB)
    with refused("QUOTA_EXCEEDED", f"limits.{general}.leases"):
        favoured.lease()
    with refused("OUT_OF_MEMORY", f"limits.{general}.memory"):
        ordinary.lease(4 * MIB)


@lane_only
def test_a_sessions_name_lifts_no_limit_of_its_user(make_daemon, connect):
    keys = {"users.root.memory": "1MiB", "sessions.special.memory": "8MiB"}
    client = connect(make_daemon(config=limits(keys)), "special")
    with refused("OUT_OF_MEMORY", "limits.users.0.memory"):
        client.lease(4 * MIB)


@lane_only
def test_a_limit_of_0_allows_none(make_daemon, login):
    keys = {f"users.{ALICE}.{key}": 0 for key in ("sessions", "requests")}
    keys |= {"sessions.a.memory": 0, "sessions.b.leases": 0}
    daemon = make_daemon(config=limits(keys))
    with refused("QUOTA_EXCEEDED"):
        login(daemon, ALICE)
    with refused("QUOTA_EXCEEDED"):
        login(daemon, ALICE, session=False).infer("echo", FOUR)
    with refused("OUT_OF_MEMORY"):
        login(daemon, BOB, "a").lease(1)
    with refused("QUOTA_EXCEEDED"):
        login(daemon, BOB, "b").lease(1)


@pytest.mark.parametrize("scope", ["total", "per_user"])
def test_requests_count_without_a_session_and_until_they_settle(make_daemon, connect, gate, scope):
    # Over HTTP no release of Triton learns of the cancellation, so the request stays in flight.
    daemon = make_daemon(http=True, config=limits({f"{scope}.requests": 1}))
    client, anonymous = connect(daemon), connect(daemon, session=False)
    abandoned = client.hold(gate, "slow", FOUR, number=1)
    abandoned.cancel()
    with refused("CANCELLED"):
        abandoned.result()

    with refused("QUOTA_EXCEEDED") as error:
        anonymous.infer("echo", FOUR)
    assert (error.outcome, error.settled) == (pb.OUTCOME_NOT_RUN, True)
    with refused("QUOTA_EXCEEDED"):
        next(anonymous.stream("echo", FOUR))

    gate.open()
    client.call("Settle", number=1)
    gate.close()
    anonymous.hold(gate, "slow", FOUR)
    with refused("QUOTA_EXCEEDED"):
        client.infer("echo", FOUR)


@lane_only
def test_memory_that_a_dead_client_left_draining_is_charged_to_its_user(make_daemon, login, gate):
    daemon = make_daemon(config=limits({"per_user.memory": "1MiB"}))
    gone, successor = login(daemon, ALICE), login(daemon, ALICE)
    gone.hold(gate, "slow", **gone.lease(MIB).io(1))
    gone.close()
    wait_until(lambda: successor.status().memory[0].draining_bytes == MIB)
    with refused("OUT_OF_MEMORY", "limits.per_user.memory"):
        successor.lease()

    gate.open()
    wait_until(lambda: not successor.status().leases)
    successor.assert_works(successor.lease(MIB))


@lane_only
@pytest.mark.parametrize("limit", [{"per_session.leases": 1}, {"total.memory": "1MiB"}], ids=str)
def test_a_lease_waits_for_a_released_one_that_triton_is_slow_to_unregister(
    make_triton, make_daemon, connect, limit
):
    triton = make_triton(["slow"])
    client = connect(make_daemon(triton, config=limits(limit)))
    first = client.lease(MIB)

    triton.send_signal(signal.SIGSTOP)
    try:
        client.release(first)
        second = client.start("Lease", byte_size=MIB)
        time.sleep(0.75)  # Other waits for a quota end after 250 ms.
    finally:
        triton.send_signal(signal.SIGCONT)

    assert [lease.byte_size for lease in second.result().leases] == [MIB]


@lane_only
def test_an_output_is_not_lost_for_want_of_quota_for_its_lease(make_daemon, connect):
    client = connect(make_daemon(config=limits({"per_session.memory": "4KiB"})))
    client.lease()
    result = client.infer("echo", FOUR, inline_limit=0)
    assert not result.response.leases
    assert_same(result["OUTPUT0"], FOUR["INPUT0"])


@lane_only
def test_leases_asked_for_at_once_cannot_overshoot(make_daemon, connect):
    client = connect(make_daemon(config=limits({"total.memory": "8MiB"})))
    calls = [client.start("Lease", byte_size=MIB) for _ in range(32)]
    for call in calls[:8]:
        call.result()
    for call in calls[8:]:
        with refused("OUT_OF_MEMORY"):
            call.result()
    (host,) = client.status().memory
    assert (host.limit_bytes, host.leased_bytes, host.refused) == (8 * MIB, 8 * MIB, 24)
