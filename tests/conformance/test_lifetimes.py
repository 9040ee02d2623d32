"""Connecting, refusals, closing, and the death of a client."""

import concurrent.futures
import contextlib
import time

import numpy as np
import pytest

from conformance.driver import Driver, Failure, refused
from conformance.tensors import four, ints, same
from support import wait_until


def names_of_sessions(daemon):
    return [session["name"] for session in daemon.status().get("sessions", [])]


def test_the_socket_is_the_argument_or_else_the_variable(language, make_daemon):
    by_variable, by_argument = make_daemon(), make_daemon()
    with Driver(language, {"TENSORLEASE_SOCKET": by_variable.socket}) as driver:
        driver.connect(name="first")
        driver.connect(name="second", socket=by_argument.socket)
        driver.connect(name="third", socket=by_argument.target)
        assert names_of_sessions(by_variable) == ["first"]
        assert names_of_sessions(by_argument) == ["second", "third"]
    by_variable.wait_until_empty()


def test_without_a_daemon_connecting_fails_and_names_the_socket(driver, make_daemon):
    socket = make_daemon(start=False).socket
    with refused("DAEMON_UNAVAILABLE", socket, retryable=True):
        driver.connect(socket=socket)


def test_connecting_can_wait_for_the_daemon(connect, make_daemon):
    daemon = make_daemon(start=False)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        connecting = threads.submit(connect, daemon, name="early", wait_ms=60_000)
        time.sleep(0.3)
        assert not connecting.done()
        daemon.start()
        connecting.result()
    assert names_of_sessions(daemon) == ["early"]


def test_a_refusal_gives_its_reason_and_leaves_the_client_usable(client, load):
    with refused("MODEL_UNAVAILABLE", "no_such_model"):
        client.model("no_such_model").call("describe")

    model = load("moody")
    with refused("TENSOR_UNKNOWN", "TYPO", outcome="NOT_RUN", retryable=False):
        model.infer({"INPUT0": ints(1), "TYPO": ints(1)})
    with refused("TENSOR_MISMATCH", "INPUT0", outcome="NOT_RUN", retryable=False):
        model.infer({"INPUT0": ints(1, 2)})
    for infer in (model.infer, model.make("lease").run):
        with refused("MODEL_FAILED", "-1 is negative", retryable=False):
            infer({"INPUT0": ints(-1)})
        assert infer({"INPUT0": ints(3)}).keys() == {"OUTPUT0", "ODD"}


def test_a_lease_refuses_what_does_not_fit(load):
    lease = load("identity_int32").make("lease", shapes={"INPUT0": [4], "OUTPUT0": [2]})
    with pytest.raises(Failure, match="INPUT0"):
        lease.run({"INPUT0": np.arange(100_000, dtype=np.int32)})
    assert same(lease.run({"INPUT0": ints(1, 2)})["OUTPUT0"], ints(1, 2))


def test_a_lease_beyond_the_limit_is_refused(connect, make_daemon, triton):
    triton.load("identity_uint8")
    daemon = make_daemon(config={"limits": {"per_session": {"memory": "1MiB"}}})
    with refused("OUT_OF_MEMORY", "1 MiB"):
        connect(daemon).model("identity_uint8").make("lease", shapes={"INPUT0": [2 << 20]})


def test_a_closed_lease_makes_room_for_the_next(connect, make_daemon, triton):
    triton.load("identity_uint8")
    daemon = make_daemon(config={"limits": {"total": {"memory": "6MiB"}}})
    first, second = (connect(daemon).model("identity_uint8") for _ in range(2))
    layout = {"shapes": {"INPUT0": [4 << 20]}}
    lease = first.make("lease", **layout)
    with refused("OUT_OF_MEMORY", retryable=True):
        second.make("lease", **layout)
    lease.close()

    def lease_again():
        with contextlib.suppress(Failure):
            return second.make("lease", **layout)

    wait_until(lease_again, "the closed lease's memory")


def test_a_lease_can_wait_for_room(connect, make_daemon, triton):
    triton.load("identity_uint8")
    daemon = make_daemon(config={"limits": {"total": {"memory": "6MiB"}}})
    model, layout = connect(daemon).model("identity_uint8"), {"shapes": {"INPUT0": [4 << 20]}}
    first = model.make("lease", **layout)
    waiting = model.start("lease", wait_ms=600_000, **layout, **{"as": "patient"})
    wait_until(lambda: int(daemon.status()["memory"][0]["waiting"]), "the lease to wait")
    with refused("OUT_OF_MEMORY"):  # This takes as long as a lease without `wait_ms` is given.
        model.make("lease", **layout)
    assert not waiting.done()
    first.close()
    waiting.reply()


def test_a_client_beyond_the_quota_of_sessions_is_refused(connect, driver, make_daemon):
    daemon = make_daemon(config={"limits": {"total": {"sessions": 1}}})
    connect(daemon)
    with refused("QUOTA_EXCEEDED", "limits.total.sessions"):
        driver.connect(socket=daemon.socket)


def test_what_is_closed_refuses_to_be_used(load):
    model = load("slow")
    lease, pool = model.make("lease"), model.make("pool", size=1)
    slot = pool.make("acquire")
    for each in (lease, slot):
        each.run(four(1))
        each.close()
        with pytest.raises(Failure):
            each.call("write", inputs=four(2))
        with pytest.raises(Failure):
            each.run()
        each.close()
    pool.close()
    with pytest.raises(Failure):
        pool.make("acquire", timeout_ms=1000)
    pool.close()
    assert same(model.infer(four(3))["OUTPUT0"], ints(3, 3, 3, 3))


def test_a_closed_client_gives_all_back_and_refuses_to_be_used(client, load, daemon, triton):
    model, gate = load("slow"), triton.gate()
    lease, pool = model.make("lease"), model.make("pool", size=2)
    in_flight = model.start("infer", inputs=four(1), options={"parameters": gate.parameters})
    gate.wait_for_arrival()
    client.close()
    with pytest.raises(Failure):
        in_flight.reply()
    gate.open()
    daemon.wait_until_empty()

    uses = [
        lambda: model.infer(four(1)),
        lambda: model.make("lease"),
        lambda: lease.run(four(1)),
        lambda: pool.make("acquire", timeout_ms=1000).run(four(1)),
    ]
    for use in uses:
        with pytest.raises(Failure):
            use()
    assert not daemon.status().get("sessions")


def test_a_view_of_a_closed_lease_does_not_crash(client, load, daemon):
    lease = load("slow").make("lease")
    lease.call("write", inputs=four(7))
    view = lease.make("view", name="INPUT0")
    assert view.call("peek")["values"] == [7] * 4
    lease.close()
    client.close()
    daemon.wait_until_empty()
    with contextlib.suppress(Failure):
        assert view.call("peek").get("values", []) in ([7] * 4, [0] * 4, [])
    assert view.driver.alive


def test_a_revoked_client_does_not_come_back(load, daemon):
    model = load("slow")
    (session,) = daemon.status()["sessions"]
    assert daemon.run("revoke", "--session", str(session["id"])).returncode == 0

    def is_told():
        with pytest.raises(Failure) as caught:
            model.make("lease")
        return caught.value.reason == "REVOKED"

    wait_until(is_told, "the client to learn that it was revoked")
    with refused("REVOKED"):
        model.infer(four(1))
    daemon.wait_until_empty()


def test_a_killed_client_leaves_nothing(language, daemon, triton):
    triton.load("slow", "running_sums")
    gate = triton.gate()
    with Driver(language) as victim:
        client = victim.connect(socket=daemon.socket)
        client.model("running_sums").make("sequence").step(1)
        model = client.model("slow")
        model.make("pool", size=2).make("acquire")
        lease = model.make("lease")
        lease.call("write", inputs=four(1))
        lease.start("run", options={"parameters": gate.parameters})
        gate.wait_for_arrival()
        victim.kill()
    wait_until(lambda: len(daemon.files()) == 1, "all but the lease in Triton's hands to go")
    gate.open()
    daemon.wait_until_empty()
    assert [step["end"] for step in triton.journal("running_sums")] == [False, True]
