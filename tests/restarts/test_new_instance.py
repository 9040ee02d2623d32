"""A daemon that starts on the same socket under another instance takes over all the same."""

import uuid

import pytest

from api.client import refused
from api.unsettled import assert_unsettled
from support import wait_until
from support.paths import SHM

MODELS = ["slow"]


def new_name():
    return f"named-{uuid.uuid4().hex[:8]}"


def rename(daemon):
    """Takes effect at the next start."""
    if "--instance" not in daemon.arguments:
        daemon.arguments += ["--instance", ""]
    daemon.arguments[-1] = new_name()


def left_of(prefix, triton):
    return [*SHM.glob(f"{prefix}*"), *triton.registrations(prefix)]


def test_leases_are_adopted_and_nothing_keeps_the_old_name(
    client, daemon, mortal, resume, triton, ending
):
    lease = client.lease()
    client.infer("echo", **lease.io(1))
    process = mortal("idle")
    old = daemon.region_prefix
    daemon.end(ending)
    process.kill()
    process.wait()
    rename(daemon)
    daemon.start()

    wait_until(lambda: not left_of(old, triton), "the old instance's files and regions to go")
    client = resume(client)
    assert lease.holds_output(1)
    client.assert_works(lease)
    assert [str(path) for path in daemon.files()] == [client.lease_status(lease).path]
    client.close()
    daemon.wait_until_empty()


def test_a_request_is_still_fenced_two_names_later(client, daemon, resume, triton, gate):
    lease = client.lease()
    client.hold(gate, "slow", **lease.io(1), number=1)
    old = []
    for _ in range(2):
        old.append(daemon.region_prefix)
        rename(daemon)
        daemon.restart()
    daemon.restart()

    client = resume(client)
    assert_unsettled(client, 1)
    gate.open()
    client.call("Settle", number=1)
    assert lease.holds_output(1)
    client.assert_works(lease)
    wait_until(lambda: not any(left_of(prefix, triton) for prefix in old))


@pytest.mark.parametrize("first", ["the heir", "the namesake"])
def test_a_daemon_that_now_has_the_old_name_is_left_alone_and_takes_nothing(
    make_daemon, connect, first
):
    config = {"instance": new_name()}
    heir = make_daemon(http=True, config=config)
    lease = (client := connect(heir)).lease()
    heir.kill()
    rename(heir)
    if first == "the heir":
        heir.start()
    namesake = make_daemon(http=True, config=config)
    theirs = (other := connect(namesake)).lease()
    if first == "the namesake":
        heir.start()

    client = connect(heir, session=False).resume(client)
    if first == "the heir":
        client.assert_works(lease)
        assert len(heir.files()) == 1
    else:
        with refused("LEASE_LOST", "deleted"):
            client.infer("echo", **lease.io(1))
    heir.stop()
    other.assert_works(theirs)
    assert namesake.files() == [theirs.path]
    assert other.status().counters.registrations == 1


def test_regions_are_swept_from_a_triton_that_the_old_names_daemon_does_not_front(
    make_triton, make_daemon, connect, triton
):
    config = {"instance": new_name()}
    heir = make_daemon(config=config)
    connect(heir).lease()
    old = heir.region_prefix
    heir.kill()
    make_daemon(make_triton(start=False), config=config)
    assert len(triton.registrations(old)) == 2
    rename(heir)
    heir.start()
    wait_until(lambda: not triton.registrations(old))


def test_the_state_forgets_the_runs_of_which_nothing_is_left(daemon, connect):
    sizes = []
    for _ in range(4):
        daemon.hand_over()
        sizes.append(daemon.state_path.stat().st_size)
        daemon.start()
        # It forgets them once it has Triton's two lists of regions, which it has asked for by now.
        for _ in range(2):
            connect(daemon, session=False).call("ListModels")
    assert sizes[1] == sizes[2] == sizes[3]
