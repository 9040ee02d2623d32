"""Death, forking, attaching and web servers."""

import concurrent.futures
import contextlib
import http.client
import os
import pickle
import signal
import socket

import numpy as np
import pytest

import tensorlease
from python_client.helpers import PROGRAMS, refused, run_python, step
from support import DEADLINE


def start_victim(spawn, *arguments):
    victim = spawn(PROGRAMS / "victim.py", *arguments)
    assert victim.stdout.readline() == "ready\n"
    return victim


def private_descriptors(daemon):
    """Those that a client can cause. Connections to Triton come and go by themselves."""
    with open(f"/proc/{daemon.pid}/net/unix") as table:
        lane = {f"socket:[{row.split()[6]}]" for row in table if row.rstrip().endswith(daemon.lane)}
    return [each for each in daemon.descriptors() if each in lane or "/dev/shm/" in each]


@pytest.mark.parametrize("state", ["idle", "leasing", "inferring", "forked"])
def test_a_killed_client_leaves_nothing(daemon, spawn, triton, wait_until, state):
    triton.load("slow")
    gate, before = triton.gate(), private_descriptors(daemon)
    victim = start_victim(spawn, state, gate.path)
    if state == "inferring":
        gate.wait_for_arrival()
    assert daemon.files()
    victim.kill()
    victim.wait()
    gate.open()
    daemon.wait_until_empty()
    wait_until(lambda: set(private_descriptors(daemon)) <= set(before), "its descriptors to go")


def test_a_stopped_client_keeps_its_leases(daemon, model, spawn):
    slow = model("slow")
    victim = start_victim(spawn, "idle")
    victim.send_signal(signal.SIGSTOP)
    os.waitpid(victim.pid, os.WUNTRACED)
    files = daemon.files()
    slow.infer({"INPUT0": [0] * 4})
    assert daemon.files() == files != []
    victim.send_signal(signal.SIGCONT)
    assert victim.communicate("\n", DEADLINE)[0] == "[1, 2, 3, 4]\n"


def test_a_client_killed_in_mid_sequence_frees_its_slot(model, spawn, triton):
    triton.load("slow")
    one_slot = model("running_sum")
    start_victim(spawn, "in a sequence").kill()
    result = one_slot.sequence().infer(step(1), end=True, timeout=DEADLINE)
    assert result["OUTPUT0"].item() == 1


@pytest.mark.parametrize("flavour", ["threads", "gevent"])
def test_a_forked_child_sends_nothing_for_its_parent(daemon, triton, flavour):
    triton.load("slow", "running_sum")
    assert run_python(daemon, PROGRAMS / "forking.py", flavour) == ["both sides are well"]
    daemon.wait_until_empty()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_workers_infer_and_fill_a_lease(daemon, triton, method):
    triton.load("identity_int32")
    lines = run_python(daemon, PROGRAMS / "workers.py", method)
    assert lines == ["[0, 1, 2, 3, 4, 5]", "[0, 1, 2, 3]"]
    daemon.wait_until_empty()


def test_a_lease_whose_handle_was_given_out_is_never_reused(client, daemon, wait_until):
    with client.lease(64) as lease:
        handle = pickle.loads(pickle.dumps(lease.handle(np.int32, (2, 2), offset=16)))
        attached = tensorlease.attach(handle)
        attached[:] = 7
        assert lease.array(np.int32).tolist() == [0] * 4 + [7] * 4 + [0] * 8
    wait_until(lambda: not daemon.files(), "the lease to go")
    with client.lease(64) as later:
        attached[:] = 9
        assert later.read() == bytes(64)
    with refused("LEASE_UNKNOWN", "released"):
        tensorlease.attach(handle)


@pytest.fixture
def gunicorn(spawn, triton):
    """Serves programs/web.py with --preload, and returns the master and a function that GETs."""
    triton.load("identity_int32", "slow")
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:

        def get(path):
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=DEADLINE)
            with contextlib.closing(connection):
                connection.request("GET", path)
                return [int(word) for word in connection.getresponse().read().split()]

        def stop(master):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(master.pid, signal.SIGKILL)

        def serve(*options):
            master = spawn(
                *("-m", "gunicorn", "--preload", "--no-control-socket", "--chdir", PROGRAMS),
                *("--bind", f"fd://{listener.fileno()}", *options, "web"),
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            stack.callback(stop, master)
            return master, get

        yield serve


WORKERS = {"sync": (), "threads": ("--threads", 4), "gevent": ("--worker-class", "gevent")}


@pytest.mark.parametrize("kind", WORKERS)
def test_gunicorn_workers_are_right_and_recycled_cleanly(daemon, gunicorn, wait_until, kind):
    def get_again_if_dropped(number):
        # A worker that is being recycled may close a connection that it has yet to read.
        with contextlib.suppress(ConnectionError):
            return get(f"/{number}")
        return get_again_if_dropped(number)

    master, get = gunicorn("--workers", 2, "--max-requests", 10, *WORKERS[kind])
    workers = set()
    with concurrent.futures.ThreadPoolExecutor(4) as threads:

        def has_been_recycled():
            for number, (pid, *answers) in enumerate(threads.map(get_again_if_dropped, range(20))):
                assert answers == [number]
                workers.add(pid)
            return len(workers) > 3

        wait_until(has_been_recycled, "workers to be replaced")
    assert master.pid not in workers
    wait_until(lambda: len(daemon.status()["sessions"]) <= 3, "old workers' sessions to go")
    assert master.pid in [session["pid"] for session in daemon.status()["sessions"]]
    master.terminate()
    assert master.wait(DEADLINE) == 0
    daemon.wait_until_empty()


def test_under_gevent_slow_requests_block_only_their_greenlets(
    daemon, gunicorn, triton, wait_until
):
    _, get = gunicorn("--workers", 1, *WORKERS["gevent"])
    with concurrent.futures.ThreadPoolExecutor(20) as threads, triton.gate() as gate:
        stuck = [threads.submit(get, f"/{number}?{gate.path}") for number in range(20)]
        wait_until(lambda: any(each["in_flight"] == 20 for each in daemon.status()["sessions"]))
        assert get("/99")[1:] == [99]
    assert [each.result()[1] for each in stuck] == list(range(20))
