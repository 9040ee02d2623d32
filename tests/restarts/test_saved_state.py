"""The journal beside the socket: what it costs, and what becomes of one that is not as written."""

import contextlib
import os
import random
import signal
import stat
import subprocess
import threading
import time
from pathlib import Path

import pytest

from api.client import refused
from api.namespaces import with_own_mounts
from api.routes import both_framings
from support import wait_until

MAGIC_BYTES = 8
HEADER_BYTES = 12


def test_the_state_is_private_and_has_a_format_version(client, daemon):
    assert stat.filemode(daemon.state_path.stat().st_mode) == "-rw-------"
    assert daemon.state_path.read_bytes()[MAGIC_BYTES:HEADER_BYTES] == (1).to_bytes(4, "little")


@both_framings
def test_plain_inference_leaves_the_state_untouched(client, daemon, connect):
    def snapshot():
        file = daemon.state_path.stat()
        return file.st_ino, file.st_mtime_ns, daemon.state_path.read_bytes()

    without_lease = snapshot()
    lease = client.lease()
    before = snapshot()
    assert before != without_lease

    sessionless = connect(daemon, session=False)
    for number in range(1, 30):
        client.infer("echo", **lease.io(number), number=number)
        client.call("Settle", number=number)
        client.call("Write", lease_id=lease.id, data=b"x")
        client.call("Read", slice=lease.slice())
        sessionless.infer("echo", {"INPUT0": [number]})
    assert snapshot() == before


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 0x10]) + data[position + 1 :]


DAMAGE = {
    "text": lambda data: b"this is no journal\n" * 20,
    "zeros": lambda data: bytes(len(data)),
    "half a header": lambda data: data[: HEADER_BYTES // 2],
    "a bit of the magic": lambda data: flipped(data, 0),
    "a bit of the first record": lambda data: flipped(data, HEADER_BYTES + 1),
    "a bit in the middle": lambda data: flipped(data, len(data) // 2),
    "a newer version": lambda data: (
        data[:MAGIC_BYTES] + (2).to_bytes(4, "little") + data[HEADER_BYTES:]
    ),
}


def assert_swept_and_sound(daemon, client, connect, resume):
    daemon.wait_until_empty()
    with refused("SESSION_UNKNOWN"):
        resume(client)

    lease = (newcomer := connect(daemon)).lease()
    daemon.restart()
    resume(newcomer).assert_works(lease)


def warnings_of_state(daemon):
    lines = daemon.log().splitlines()
    return [line for line in lines if "warning" in line and "saved state" in line]


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_or_newer_state_means_a_clean_sweep_and_a_warning(
    client, daemon, connect, resume, damage
):
    for _ in range(6):
        client.lease()
    daemon.kill()
    daemon.state_path.write_bytes(DAMAGE[damage](daemon.state_path.read_bytes()))
    daemon.start()

    assert_swept_and_sound(daemon, client, connect, resume)
    assert len(warnings_of_state(daemon)) == 1


def test_without_its_state_a_daemon_sweeps(client, daemon, connect, resume):
    client.lease()
    daemon.kill()
    daemon.state_path.unlink()
    daemon.start()
    assert_swept_and_sound(daemon, client, connect, resume)


def test_a_copy_of_a_running_daemons_state_adopts_nothing(client, daemon, make_daemon, connect):
    lease = client.lease()
    other = make_daemon(start=False)
    other.state_path.write_bytes(daemon.state_path.read_bytes())
    other.start()

    assert not other.status().get("sessions")
    assert warnings_of_state(other)
    other.stop()
    assert lease.path.exists()
    client.assert_works(lease)


@pytest.mark.parametrize("written", [0.0, 0.1, 0.5, 0.99])
def test_a_torn_last_record_loses_only_what_it_was_about(client, daemon, resume, written):
    kept = client.lease()
    start = daemon.state_path.stat().st_size
    client.lease()
    end = daemon.state_path.stat().st_size
    daemon.kill()
    os.truncate(daemon.state_path, start + int(written * (end - start)))
    daemon.start()

    client = resume(client)
    assert list(client.opened.lease_ids) == [kept.id]
    wait_until(lambda: daemon.files() == [kept.path])
    added = client.lease()
    daemon.restart()
    client = resume(client)
    assert sorted(client.opened.lease_ids) == [kept.id, added.id]
    assert not warnings_of_state(daemon)


@pytest.fixture
def small_disk(tmp_path):
    """Ask for it before `make_daemon`. It is mounted only for a process that waits."""
    mounted = with_own_mounts(f"mount -t tmpfs -o size=64k tmpfs {tmp_path}", f"cd {tmp_path}")
    with subprocess.Popen([*mounted, "cat"], stdin=subprocess.PIPE) as holder:
        folder = Path(f"/proc/{holder.pid}/cwd")
        wait_until(lambda: folder.readlink() == tmp_path, "the mount")
        yield folder


@pytest.mark.parametrize("then", ["a hand-over at once", "a kill later"])
def test_the_state_is_written_again_after_the_disk_was_full(small_disk, make_daemon, connect, then):
    daemon = make_daemon(http=True, start=False)
    daemon.move_socket(small_disk)
    client = connect(daemon.start())
    filler = small_disk / "filler"

    def fill():
        with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    fill()
    while not warnings_of_state(daemon):
        client.lease()
    fill()
    client.lease()
    filler.unlink()

    if then == "a kill later":
        wait_until(daemon.state_path.exists, "the state to be written again")
        client.lease()
    daemon.restart(signal.SIGKILL if then == "a kill later" else signal.SIGUSR2)
    client = connect(daemon, session=False).resume(client)
    assert sorted(client.opened.lease_ids) == sorted(client.leases)
    for lease in client.leases.values():
        client.assert_works(lease)


def lease_and_release_until_the_kill(client, chance):
    """Returns the id of the lease whose Release was cut off, if one was."""
    releasing = None
    with contextlib.suppress(ConnectionError):
        while True:
            if len(client.leases) > chance.randrange(1, 12):
                lease = chance.choice(list(client.leases.values()))
                releasing = lease.id
                client.release(lease)
                releasing = None
            else:
                lease = client.lease()
                lease.memory[:8] = lease.id.to_bytes(8, "little")
                client.infer("echo", **lease.io(1, offset=128))
    return releasing


@pytest.mark.parametrize("seed", range(2))
def test_the_state_is_right_after_a_kill_at_any_instant(client, daemon, resume, seed):
    chance = random.Random(seed)
    for _ in range(10):
        killer = threading.Timer(chance.uniform(0, 0.03), daemon.send_signal, [signal.SIGKILL])
        killer.start()
        releasing = lease_and_release_until_the_kill(client, chance)
        killer.join()
        daemon.kill()
        # And once more, while a daemon reads the state, sweeps, and writes the state anew.
        daemon.launch()
        time.sleep(chance.uniform(0, 0.06))
        daemon.restart()

        client = resume(client)
        adopted = set(client.opened.lease_ids)
        assert adopted >= set(client.leases)
        unknown = adopted - set(client.leases)
        # Only the one call that was cut off is in doubt: a Release, or else a Lease.
        assert unknown <= {releasing} if releasing else len(unknown) <= 1
        for lease_id in unknown:
            client.call("Release", lease_id=lease_id)
        client.call("Settle", number=1)
        for lease in client.leases.values():
            assert lease.memory[:8] == lease.id.to_bytes(8, "little")
        paths = sorted(lease.path for lease in client.leases.values())
        wait_until(lambda paths=paths: daemon.files() == paths, "the other files to be swept")

    assert not warnings_of_state(daemon)
    client.close()
    daemon.wait_until_empty()
