"""The next daemon adopts the host leases of clients that still live, and sweeps the rest."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from api.client import KIB, MIB, refused
from api.routes import both_framings, every_route
from api.unsettled import assert_unsettled
from support import DEADLINE, wait_until

MODELS = ["slow"]


def test_a_stream_just_breaks_when_its_daemon_is_succeeded(connect, daemon, ending):
    on_lane, on_grpc = connect(daemon, framing="lane"), connect(daemon, framing="grpc")
    daemon.restart(ending)
    with pytest.raises(ConnectionError):
        next(on_lane.events)
    with pytest.raises(grpc.RpcError) as broken:
        next(on_grpc.events)
    assert broken.value.code() == grpc.StatusCode.UNAVAILABLE


@both_framings
def test_leases_keep_their_ids_bytes_and_mappings(client, daemon, resume, ending):
    contents = {client.lease(size): os.urandom(size) for size in (200, 4 * KIB, 3 * MIB)}
    for lease, data in contents.items():
        lease.memory[:] = data
    before = client.session_status()
    old_names = set(daemon.registrations())

    daemon.restart(ending)
    (waiting,) = daemon.status()["sessions"]
    assert waiting["awaiting_resume"]
    resumed = resume(client)

    assert (resumed.token, resumed.opened.session_id) == (client.token, client.opened.session_id)
    assert sorted(resumed.opened.lease_ids) == [lease.id for lease in contents]
    after = resumed.session_status()
    assert not after.awaiting_resume
    for field in "name", "pid", "uid", "leases", "held_bytes":
        assert getattr(after, field) == getattr(before, field)
    for lease, data in contents.items():
        assert resumed.call("Read", slice=lease.slice()).data == lease.memory[:] == data
        resumed.assert_works(lease)
    assert len(set(daemon.registrations()) - old_names) == len(daemon.registrations()) == 3

    resumed.close()
    daemon.wait_until_empty()


def test_ids_and_files_of_the_last_daemon_are_not_used_again(client, daemon, connect, ending):
    last = connect(daemon)
    old = last.lease()
    last.close()
    wait_until(lambda: len(client.status().sessions) == 1)
    daemon.restart(ending)

    new = (newcomer := connect(daemon)).lease()
    assert newcomer.opened.session_id > last.opened.session_id
    assert new.id > old.id
    assert new.path != old.path


def test_leases_outlive_daemons_that_their_client_never_met(client, daemon, resume):
    first = client.lease()
    client.infer("echo", **first.io(1))
    daemon.restart()
    client = resume(client)
    second = client.lease()
    client.infer("echo", **second.io(2))
    for ending in signal.SIGKILL, signal.SIGUSR2, signal.SIGKILL:
        daemon.restart(ending)

    client = resume(client)
    assert first.holds_output(1) and second.holds_output(2)
    for lease in first, second:
        client.assert_works(lease)
    wait_until(lambda: len(daemon.registrations()) == 2)


def test_what_has_no_living_owner_is_swept(client, daemon, connect, mortal, resume, ending):
    kept, released = client.lease(), client.lease()
    client.release(released)
    closed = connect(daemon)
    closed.lease()
    closed.close()
    process = mortal("idle")
    wait_until(lambda: len(client.status().sessions) == 2)

    daemon.end(ending)
    process.kill()
    process.wait()
    daemon.start()

    with refused("SESSION_UNKNOWN"):
        resume(closed)
    client = resume(client)
    assert list(client.opened.lease_ids) == [kept.id]
    client.assert_works(kept)
    wait_until(lambda: daemon.files() == [kept.path] and len(daemon.registrations()) == 1)
    wait_until(lambda: len(client.status().sessions) == 1)
    assert client.status().memory[0].leased_bytes == kept.info.byte_size


@pytest.mark.parametrize("daemon_config", [{"resume_grace": "50ms"}])
def test_a_session_waits_for_its_process_however_long_and_goes_with_it(daemon, mortal):
    process = mortal("idle")
    process.send_signal(signal.SIGSTOP)
    daemon.restart()
    wait_until(lambda: daemon.status()["uptime_ms"] > 500)
    (session,) = daemon.status()["sessions"]
    assert (session["pid"], session["awaiting_resume"], session["leases"]) == (process.pid, True, 1)

    process.kill()
    daemon.wait_until_empty()


def test_a_stop_ends_the_sessions_that_were_not_resumed_too(client, daemon, resume):
    client.lease()
    daemon.restart()
    daemon.stop()
    daemon.start()
    with refused("SESSION_UNKNOWN"):
        resume(client)


@both_framings
def test_a_session_has_one_stream_and_a_wrong_token_resumes_nothing(
    client, daemon, connect, resume
):
    lease = client.lease()
    with refused("INVALID_REQUEST"):
        resume(client)
    daemon.restart()
    with refused("SESSION_UNKNOWN"):
        connect(daemon, session=False).open_session(resume=client.token[:-1])

    resumed = resume(client)
    with refused("INVALID_REQUEST"):
        resume(client)
    resumed.assert_works(lease)
    assert client.token not in daemon.log()


def remove(path):
    path.unlink()


def truncate(path):
    os.truncate(path, 1)


def replace(path):
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [remove, truncate, replace])
def test_a_lease_whose_file_was_damaged_meanwhile_is_lost(client, daemon, resume, damage):
    damaged, sound = client.lease(), client.lease()
    io = damaged.io(1)
    daemon.kill()
    damage(damaged.path)
    daemon.start()

    client = resume(client)
    assert list(client.opened.lease_ids) == [sound.id]
    assert list(next(client.events).leases_lost.lease_ids) == [damaged.id]
    with refused("LEASE_LOST"):
        client.infer("echo", **io)
    client.assert_works(sound)
    wait_until(lambda: daemon.files() == [sound.path] and len(daemon.registrations()) == 1)


@pytest.mark.parametrize("daemon_config", [{"limits": {"per_user": {"memory": "1MiB"}}}])
def test_adopted_leases_count_against_their_owners_quota(client, daemon, connect, resume):
    lease = client.lease(MIB)
    daemon.restart()
    with refused("OUT_OF_MEMORY", "limits.per_user.memory"):
        connect(daemon).lease()

    client = resume(client)
    client.release(lease)
    assert client.call("Lease", byte_size=MIB, wait_us=int(DEADLINE * 1e6)).leases


@every_route
def test_a_request_in_flight_at_the_kill_writes_into_no_newer_result(client, daemon, resume, gate):
    lease = client.lease()
    client.hold(gate, "slow", **lease.io(1), number=7)
    daemon.restart()
    client = resume(client)

    for number in 7, 8:
        assert_unsettled(client, number)
    assert client.lease_status(lease).registration == "fencing"
    newer = client.submit("echo", {"INPUT0": [2] * 4}, [lease.room("OUTPUT0", 64, 16)])
    client.assert_works()
    assert client.sent_upstream() == 1
    assert lease.holds_output(0)

    gate.open()
    newer.result()
    client.call("Settle", number=7)
    assert lease.holds_output(2)
    assert gate.arrivals == 1


def test_write_and_read_wait_for_a_request_of_the_last_daemon(client, daemon, resume, gate):
    written, read = client.lease(), client.lease()
    client.hold(gate, "slow", **written.io(1))
    client.hold(gate, "slow", **read.io(2))
    daemon.restart()
    client = resume(client)

    writing = client.start("Write", lease_id=written.id, offset=64, data=b"x" * 16)
    reading = client.start("Read", slice=read.slice(64, 16))
    assert_unsettled(client, 1)
    gate.open()
    writing.result()
    assert reading.result().data == read.memory[:16]
    client.call("Settle", number=1)
    assert written.memory[64:80] == b"x" * 16


def test_a_request_is_still_fenced_two_daemons_later(client, daemon, resume, gate):
    lease = client.lease()
    client.hold(gate, "slow", **lease.io(1), number=1)
    daemon.restart()
    daemon.restart()
    client = resume(client)
    assert_unsettled(client, 1)
    gate.open()
    client.call("Settle", number=1)
    assert lease.holds_output(1)


def test_a_region_under_the_first_releases_kind_of_name_is_fenced_too(
    client, daemon, resume, triton, gate
):
    lease = client.lease()
    daemon.kill()
    (secret,) = daemon.registrations()
    numbered = f"{lease.path.name}.1"
    triton.call(f"systemsharedmemory/region/{secret}/unregister", {})
    region = {"key": f"/{lease.path.name}", "byte_size": lease.info.byte_size}
    triton.call(f"systemsharedmemory/region/{numbered}/register", region)
    where = {"shared_memory_region": numbered, "shared_memory_byte_size": 16}
    tensor = {"name": "INPUT0", "datatype": "INT32", "shape": [4], "parameters": where}
    with ThreadPoolExecutor() as threads, gate:
        request = {"inputs": [tensor], "parameters": gate.parameters}
        threads.submit(triton.call, "models/slow/infer", request)
        gate.wait_for_arrival()
        daemon.start()
        client = resume(client)
        assert_unsettled(client, 1)

    client.assert_works(lease)
    assert numbered not in daemon.registrations()


def test_one_sessions_late_request_holds_up_no_other(client, daemon, connect, resume, gate):
    other = connect(daemon)
    lease = other.lease()
    client.hold(gate, "slow", **client.lease().io(1))
    daemon.restart()
    other = resume(other)
    other.call("Settle", number=1)
    other.assert_works(lease)


def test_the_late_request_of_a_client_that_died_too_is_swept_later(daemon, mortal, connect, gate):
    process = mortal("inferring", gate.path)
    gate.wait_for_arrival()
    (leftover,) = daemon.registrations()
    daemon.kill()
    process.kill()
    process.wait()
    daemon.start()

    lease = (newcomer := connect(daemon)).lease()
    newcomer.infer("echo", **lease.io(2))
    assert leftover in daemon.registrations()
    gate.open()
    wait_until(lambda: leftover not in daemon.registrations())
    wait_until(lambda: daemon.files() == [lease.path])
    assert lease.holds_output(2)


def test_leases_outlive_the_daemon_and_triton_together(make_triton, make_daemon, connect):
    triton = make_triton(["echo"])
    daemon = make_daemon(triton, http=True)
    client = connect(daemon)
    kept, released = client.lease(), client.lease()
    client.infer("echo", **kept.io(1))
    triton.kill()
    daemon.restart()

    client = connect(daemon, session=False).resume(client)
    client.release(released)
    wait_until(lambda: daemon.files() == [kept.path])
    triton.start()
    daemon.wait_for_upstream()
    assert kept.holds_output(1)
    client.assert_works(kept)


def test_resuming_frees_what_the_client_no_longer_lists(client, daemon, connect, triton):
    triton.load("running_sums")
    kept, dropped = client.lease(), client.lease()
    step = {"model": "running_sums", "inputs": {"INPUT0": [2]}}
    for handle in 1, 2:
        client.infer(sequence={"handle": handle}, sequence_start=True, **step)
    daemon.restart(signal.SIGUSR2)

    resumed = connect(daemon, session=False)
    sequences = [{"model": "running_sums", "sequence": {"handle": 1}}]
    keep = {"lease_ids": [kept.id], "sequences": sequences}
    events = resumed.start("OpenSession", resume=client.token, keep=keep)
    resumed.token, resumed.opened = client.token, next(events).opened

    assert list(resumed.opened.lease_ids) == [kept.id]
    wait_until(lambda: not dropped.path.exists(), "the lease to go")
    wait_until(lambda: resumed.session_status().sequences == 1, "the sequence to end")
    assert resumed.infer(sequence={"handle": 1}, **step)["OUTPUT0"][0] == 4
    assert kept.path.exists()
