"""Nothing outlives its owner."""

import select
import signal
from pathlib import Path

import pytest

from api.routes import every_route
from support import DEADLINE, wait_until

MODELS = ["slow", "running_sum"]


@pytest.fixture
def nothing_is_left(daemon):
    """Waits until the daemon holds no more than it did before the test's client came."""

    def held():
        unix_sockets = Path("/proc/net/unix").read_text().splitlines()
        accepted = {f"socket:[{row.split()[6]}]" for row in unix_sockets if daemon.socket in row}
        return [
            it for it in daemon.descriptors() if it in accepted or "pidfd" in it or "/dev/shm" in it
        ]

    def listeners_only():
        return sum("socket" in it for it in held()) == 2 and not any("pidfd" in it for it in held())

    wait_until(listeners_only, "the connections of the daemon's start to close")
    before = held()

    def wait():
        daemon.wait_until_empty()
        wait_until(lambda: held() == before, "the client's descriptors to be closed")

    return wait


@pytest.mark.parametrize("state", ["idle", "leasing"])
def test_a_killed_client_leaves_nothing(nothing_is_left, mortal, daemon, state):
    process = mortal(state)
    wait_until(lambda: len(daemon.files()) >= (2 if state == "leasing" else 1))
    process.kill()
    nothing_is_left()


@every_route
def test_a_client_killed_in_mid_inference_leaves_nothing_once_triton_is_done(
    nothing_is_left, mortal, daemon, gate
):
    process = mortal("inferring", gate.path)
    gate.wait_for_arrival()
    process.kill()

    wait_until(lambda: daemon.status()["sessions"][0].get("ended"))
    assert [lease["state"] for lease in daemon.status()["leases"]] == ["draining"]
    assert len(daemon.registrations()) == 1
    gate.open()
    nothing_is_left()


def test_a_child_that_holds_the_connection_keeps_no_session_alive(nothing_is_left, mortal, daemon):
    process = mortal("with a child")
    process.kill()
    process.wait()
    daemon.wait_until_empty()
    # The child has the same standard output, which would be at its end if the child had gone.
    assert not select.select([process.stdout], [], [], 0)[0]
    process.stdin.close()
    nothing_is_left()


def test_a_client_killed_in_mid_sequence_frees_its_slot(mortal, connect, daemon):
    mortal("in a sequence").kill()
    client = connect(daemon)
    flags = {"sequence": {"id": 1}, "sequence_start": True, "sequence_end": True}
    assert client.infer("running_sum", {"INPUT0": [2]}, **flags)["OUTPUT0"].item() == 2


def test_a_stopped_client_keeps_its_leases_and_an_exit_frees_them(mortal, client, daemon):
    process = mortal("idle")
    process.send_signal(signal.SIGSTOP)

    def session():
        return next(it for it in client.status().sessions if it.pid == process.pid)

    wait_until(lambda: session().idle_ms > 2000)
    assert (session().ended, session().leases) == (False, 1)

    process.send_signal(signal.SIGCONT)
    process.stdin.close()
    assert process.wait(DEADLINE) == 0
    wait_until(lambda: not daemon.files())
