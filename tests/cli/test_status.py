import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import grpc
import numpy as np
import pytest

import tensorlease
from support.process import as_user
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.tensorlease_pb2_grpc import TensorLeaseServiceStub

HEALTHY, DEGRADED, DOWN = 0, 1, 2
REGISTER = """
import sys, tritonclient.grpc
client = tritonclient.grpc.InferenceServerClient(sys.argv[1])
client.register_system_shared_memory("input", sys.argv[2], 4096)
print("registered", flush=True)
sys.stdin.read()
"""


def test_status_shows_who_holds_which_lease(daemon, triton, wait_until):
    name = 'cam "1"\n\x1b[2J é'
    with grpc.insecure_channel(daemon.target) as channel:
        stub = TensorLeaseServiceStub(channel)
        events = stub.OpenSession(pb.OpenSessionRequest(name=name))
        opened = next(events).opened
        [lease] = stub.Lease(pb.LeaseRequest(session=opened.session, byte_size=3 << 20)).leases
        wait_until(lambda: daemon.status()["leases"][0]["registration"] == "ready")
        screen, status = daemon.run("status"), daemon.status()

    assert screen.returncode == HEALTHY
    lines = screen.stdout.splitlines()
    assert lines[0] == "HEALTHY   1 session, 1 lease, 3 MiB held"
    assert lines[1].startswith(f"upstream  ready  {triton.grpc_address}  Triton 2.")
    label = re.escape(f'#{opened.session_id} cam "1"\\x0a\\x1b[2J é')
    assert re.search(rf"\n{label} +{os.getpid()} +\S+ +(\S+ +)?1 +3 MiB ", screen.stdout)
    assert re.search(rf"\n{lease.id} +{label} +host +3 MiB +leased +ready ", screen.stdout)

    [session] = status["sessions"]
    assert (session["name"], session["pid"], session["uid"]) == (name, os.getpid(), os.geteuid())
    assert [entry["byte_size"] for entry in status["leases"]] == [3 << 20]
    assert opened.session not in screen.stdout + json.dumps(status)


def test_a_full_pool_names_who_holds_it_until_there_is_room(make_daemon, wait_until):
    daemon = make_daemon(config={"limits": {"total": {"memory": "4MiB"}}})
    with (
        tensorlease.connect(name="dock", socket=daemon.socket) as dock,
        tensorlease.connect(name="gate", socket=daemon.socket) as gate,
        dock.lease(4 << 20),
    ):
        with pytest.raises(tensorlease.Error):
            gate.lease(1 << 20)
        result = daemon.run("status")
        assert result.returncode == DEGRADED
        assert re.match(
            r"DEGRADED  host memory is full: #\d+ dock h.* 4 MiB.*, and #\d+ gate is being refused",
            result.stdout,
        )
        advice = re.search(r"`tensorlease (revoke .*)`", result.stdout)[1]
        assert daemon.run(*advice.split()).returncode == 0
        wait_until(lambda: daemon.run("status").returncode == HEALTHY)
        assert re.search(r"\n\d\d:\d\d:\d\d  .*dock", daemon.run("status").stdout)


def test_each_model_has_its_rate_and_both_latencies(daemon, triton):
    triton.load("echo")
    with tensorlease.connect(socket=daemon.socket) as client:
        for _ in range(3):
            client.model("echo").infer({"INPUT0": np.ones(4, np.int32)})
    latency = r"\d+[um]?s / \d+[um]?s"
    assert re.search(
        rf"\necho +3 +0 +[\d.]+/s +0 +{latency} +{latency}\n", daemon.run("status").stdout
    )


def test_filters_pick_sessions_with_their_leases(daemon):
    def picked(*flags):
        status = json.loads(daemon.run("status", "--json", *flags).stdout)
        assert len(status["leases"]) == len(status["sessions"])
        return sorted(session["name"] for session in status["sessions"])

    with (
        tensorlease.connect(name="dock", socket=daemon.socket) as dock,
        tensorlease.connect(name="gate", socket=daemon.socket) as gate,
        dock.lease(64),
        gate.lease(64),
    ):
        numbers = {session["name"]: session["id"] for session in daemon.status()["sessions"]}
        assert picked("--session", "gate") == ["gate"]
        assert picked("--session", f"#{numbers['dock']}") == ["dock"]
        assert picked("--session", "gate", "--session", str(numbers["dock"])) == ["dock", "gate"]
        assert picked("--pid", str(os.getpid()), "--user", str(os.geteuid())) == ["dock", "gate"]
        assert picked("--pid", str(os.getpid()), "--user", "54321") == []
        screen = daemon.run("status", "--pid", str(daemon.pid)).stdout
    assert screen.startswith("HEALTHY   2 sessions, 2 leases")
    assert "No session matches." in screen
    assert "dock" not in screen


def test_regions_of_tritons_api_are_marked_and_a_shared_file_is_flagged(daemon):
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm"))
        file.truncate(4096)
        for _ in range(2):
            command = [sys.executable, "-c", REGISTER, daemon.target, os.path.basename(file.name)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            assert stack.enter_context(subprocess.Popen(command, **pipes)).stdout.readline()
        result = daemon.run("status")
    assert result.returncode == HEALTHY
    assert f"\nwarning   {file.name} is registered by several processes (#" in result.stdout
    assert result.stdout.count("  Triton API\n") == 2
    assert result.stdout.count(f"  borrowed {file.name}, SHARED with 1 other session\n") == 2


def test_a_missing_gpu_takes_a_line_only_once_someone_asks_for_one(make_daemon):
    daemon = make_daemon(env={"CUDA_VISIBLE_DEVICES": ""})
    assert "\ngpu " not in daemon.run("status").stdout
    with tensorlease.connect(socket=daemon.socket) as client, client.lease(64, memory="auto"):
        assert "\ngpu " in daemon.run("status").stdout


def test_json_has_its_arrays_even_when_they_are_empty(run, daemon):
    result = run("status", "--json", "--socket", daemon.target)
    assert result.returncode == HEALTHY
    status = json.loads(result.stdout)
    assert (status["sessions"], status["leases"], status["pid"]) == ([], [], daemon.pid)


def test_without_triton_it_is_degraded_and_still_prints(make_daemon, no_triton):
    daemon = make_daemon(no_triton)
    screen, document = daemon.run("status"), daemon.run("status", "--json")
    assert (screen.returncode, document.returncode) == (DEGRADED, DEGRADED)
    assert screen.stdout.startswith("DEGRADED  ")
    assert f"upstream  not ready  {no_triton}" in screen.stdout
    assert json.loads(document.stdout)["upstream"]["ready"] is False


def test_an_http_port_that_cannot_be_used_is_a_problem(make_daemon, no_triton, wait_until):
    daemon = make_daemon(http=no_triton)
    wait_until(lambda: daemon.status()["upstream"]["http_problem"])
    result = daemon.run("status")
    assert result.returncode == DEGRADED
    assert result.stdout.startswith("DEGRADED  inference goes over gRPC")


@pytest.mark.parametrize("command", [["models"], ["infer", "m"]])
def test_no_socket_means_not_running(run, command):
    result = run(*command)
    assert (result.returncode, result.stdout) == (DOWN, "")
    assert "not running: there is no socket at 'absent.sock'" in result.stderr


def test_down_is_a_verdict_like_the_others(run):
    screen, document = run("status"), run("status", "--json")
    assert (screen.returncode, document.returncode) == (DOWN, DOWN)
    message = json.loads(document.stdout)["error"]["message"]
    assert "not running: there is no socket at 'absent.sock'" in message
    assert screen.stdout == f"DOWN      {message}\n"


def test_the_socket_of_a_killed_daemon_means_not_running(make_daemon, no_triton):
    daemon = make_daemon(no_triton)
    daemon.kill()
    result = daemon.run("status")
    assert result.returncode == DOWN
    assert "not running: nothing listens on" in result.stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_user_outside_the_group_is_told_of_the_permission(make_daemon, no_triton):
    daemon = make_daemon(no_triton)
    os.chown(daemon.socket, -1, 54322)
    # The build may lie where that user cannot reach.
    program = shutil.copy(daemon.binary, daemon.directory)
    command = [*as_user(54321), program, "status", "--socket", daemon.socket]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == DOWN
    assert f"no permission to connect to '{daemon.socket}' as user '54321'" in result.stdout
    assert "Join the group '54322': `sudo usermod -aG 54322 54321`" in result.stdout

    command[-1] = daemon.directory / "private/a.sock"
    command[-1].parent.mkdir(mode=0o700)
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "/private' has mode 0700, and is open only to its owner 'root'" in result.stdout


def test_a_stopped_daemon_does_not_hang_status(make_daemon, no_triton):
    daemon = make_daemon(no_triton)
    daemon.send_signal(signal.SIGSTOP)
    try:
        result = daemon.run("status", "--timeout", "1h")
    finally:
        daemon.send_signal(signal.SIGCONT)
    assert result.returncode == DOWN
    assert "does not answer: a signal has stopped it" in result.stdout
    assert f"`kill -CONT {daemon.pid}`" in result.stdout


def test_a_stopped_triton_does_not_hang_status(daemon, triton):
    triton.send_signal(signal.SIGSTOP)
    try:
        result = daemon.run("status")
    finally:
        triton.send_signal(signal.SIGCONT)
    assert result.stdout.startswith(("HEALTHY", "DEGRADED"))


def test_the_lane_is_not_mistaken_for_the_daemons_socket(run, make_daemon, no_triton):
    result = run("status", socket=make_daemon(no_triton).lane)
    assert result.returncode == DOWN
    assert "not its socket" in result.stdout
