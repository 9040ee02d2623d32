"""Faults of the host: /dev/shm, the cgroup, the driver, users and the configuration."""

import json
import os
import signal
import subprocess
import sys

import grpc
import pytest

import tensorlease
from api.namespaces import SHM_OF, with_own_mounts
from doctor.report import DOWN, STRANGER, WELL, doctor, first_lease_error, needs_root
from support import DEADLINE, daemon_binary
from support.process import reserve_port
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.tensorlease_pb2_grpc import TensorLeaseServiceStub

MIB = 1 << 20


@pytest.fixture
def nowhere():
    with reserve_port() as port:
        yield f"127.0.0.1:{port.getsockname()[1]}"


def test_a_tiny_dev_shm(make_daemon, vacant, nowhere):
    dockers = with_own_mounts(SHM_OF.format("64m"))
    daemon = make_daemon(nowhere, wrapper=dockers)
    diagnosis = doctor(daemon.socket).marked("FAIL")["settings"]
    assert diagnosis.startswith("/dev/shm holds only 64 MiB, which leaves 48 MiB for leases")
    for advice in diagnosis, first_lease_error(daemon, 50 * MIB):
        assert "raise --shm-size" in advice
        assert "the emptyDir's sizeLimit in a pod" in advice
    assert f"\nwarning   {diagnosis}\n" in daemon.run("status").stdout
    alone = doctor(vacant, "--upstream", nowhere, wrapper=dockers)
    assert alone.marked("FAIL")["settings"] == diagnosis


def test_a_dev_shm_that_others_have_filled(vacant, nowhere):
    crowded = with_own_mounts(SHM_OF.format("68m"), "fallocate -l 60m /dev/shm/other")
    report = doctor(vacant, "--upstream", nowhere, wrapper=crowded)
    assert "/dev/shm has only 8 MiB free" in report.marked("note")["memory"]


@pytest.mark.parametrize(
    ("mount", "cause"),
    [
        ("mount -t tmpfs -o ro tmpfs /dev/shm", "/dev/shm is read-only for the daemon. Mount it"),
        ("mount -t tmpfs tmpfs /dev", "the daemon has no /dev/shm"),
    ],
)
def test_a_dev_shm_with_which_no_daemon_can_start(vacant, nowhere, mount, cause):
    wrapper = with_own_mounts(mount)
    diagnosis = doctor(vacant, "--upstream", nowhere, wrapper=wrapper).only_fault("memory")
    assert diagnosis.startswith(cause)
    serve = [*wrapper, daemon_binary(), "serve", "--socket", vacant, "--upstream", nowhere]
    result = subprocess.run(serve, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert result.returncode == 1
    assert diagnosis in result.stderr


def test_a_client_that_cannot_see_the_daemons_dev_shm(daemon):
    apart = with_own_mounts(SHM_OF.format("1g"))
    diagnosis = doctor(daemon.socket, wrapper=apart).only_fault("mapping").partition(": ")[2]
    assert diagnosis.startswith("this process does not see the daemon's /dev/shm. Share it")

    program = (
        "import sys, tensorlease; tensorlease.connect(socket=sys.argv[1]).lease(64).write(b'x')"
    )
    client = subprocess.run(
        [*apart, sys.executable, "-c", program, daemon.socket],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        check=False,
    )
    assert diagnosis in client.stderr


def test_a_container_that_was_given_the_socket_but_not_its_folder(daemon, folder):
    alone = folder / "alone.sock"
    alone.touch()
    wrapper = with_own_mounts(f"mount --bind {daemon.socket} {alone}")
    assert "the socket's whole folder" in doctor(alone, wrapper=wrapper).only_fault("lane")


def test_a_quota_above_the_cgroups_limit(make_daemon, triton, vacant, folder):
    """The cgroup is plain files, mounted where the daemon looks for the kernel's."""
    (folder / "tree").mkdir()
    limit = folder / "tree/memory.max"
    limit.write_text(f"{32 * MIB}\n")
    (folder / "membership").write_text("0::/\n")
    wrapper = with_own_mounts(
        f"mount --bind {folder}/tree /sys/fs/cgroup",
        f"mount --bind {folder}/membership /proc/$$/cgroup",
    )
    daemon = make_daemon(wrapper=wrapper, config={"limits": {"total": {"memory": "48MiB"}}})
    cause = "the daemon's cgroup is limited to 32 MiB, which leaves 24 MiB for leases. Raise"
    diagnosis = doctor(daemon.socket).only_fault("settings")
    assert diagnosis.startswith(f"limits.total.memory is 48 MiB, but {cause}")
    settings = ["--config", daemon.directory / "config.yaml", "--upstream", triton.grpc_address]
    assert doctor(vacant, *settings, wrapper=wrapper).only_fault("settings") == diagnosis

    with tensorlease.connect(socket=daemon.socket) as client, client.lease(16 * MIB):
        assert cause in first_lease_error(daemon, 16 * MIB)
        limit.write_text(f"{64 * MIB}\n")
        client.lease(16 * MIB).release()


def test_no_cuda_driver_is_a_fault_only_for_who_wants_a_gpu(make_daemon, triton, vacant, folder):
    # On a host with a driver too, this is the library that is found, and it cannot be loaded.
    (folder / "libcuda.so.1").touch()
    without = ["env", f"LD_LIBRARY_PATH={folder}"]
    daemon = make_daemon(wrapper=without)
    diagnosis = doctor(daemon.socket, "--gpu").only_fault("gpu")
    assert diagnosis.startswith(("no CUDA driver", "this daemon was built without CUDA"))
    with grpc.insecure_channel(daemon.target) as channel:
        stub = TensorLeaseServiceStub(channel)
        events = stub.OpenSession(pb.OpenSessionRequest())
        request = pb.LeaseRequest(session=next(events).opened.session, byte_size=1)
        request.placement.memory = pb.MEMORY_KIND_CUDA
        with pytest.raises(grpc.RpcError) as refusal:
            stub.Lease(request)
    assert diagnosis in refusal.value.details()
    alone = doctor(vacant, "--gpu", "--upstream", triton.grpc_address, wrapper=without)
    assert alone.only_fault("gpu") == diagnosis

    report = doctor(daemon.socket)
    assert report.status == WELL
    assert report.marked("note")["gpu"] == f"host memory only: {diagnosis}"


@needs_root
def test_it_tries_as_the_user_that_is_named(daemon):
    os.chown(daemon.socket, -1, STRANGER)
    os.chown(daemon.lane, -1, STRANGER)
    assert doctor(daemon.socket, "--as", str(STRANGER)).status == WELL

    outsider = doctor(daemon.socket, "--as", str(STRANGER + 1))
    assert f"sudo usermod -aG {STRANGER} {STRANGER + 1}" in outsider.only_fault("socket")
    assert (outsider.status, outsider.marked("ok")) == (DOWN, {})


@needs_root
def test_what_root_may_do_the_daemons_user_may_not(triton, folder):
    folder.chmod(0o755)
    arguments = [folder / "s.sock", "--upstream", triton.grpc_address, "--as", str(STRANGER)]
    assert f"user '{STRANGER}' cannot make a socket in" in doctor(*arguments).only_fault("folder")

    (folder / "secret.yaml").touch(mode=0o600)
    report = doctor(*arguments, "--config", folder / "secret.yaml")
    assert "Permission denied" in report.only_fault("config")


@needs_root
def test_the_packages_file_and_user_are_found_unasked(triton, folder):
    (folder / "etc/tensorlease").mkdir(parents=True)
    settings = {"upstream": {"address": triton.grpc_address}, "instance": folder.name}
    (folder / "etc/tensorlease/tensorlease.yaml").write_text(json.dumps(settings))
    (folder / "etc/passwd").write_text(f"tensorlease:x:{STRANGER}:{STRANGER}::/:/bin/false\n")
    installed = with_own_mounts(
        "mount -t tmpfs -o mode=755 tmpfs /run", f"mount --bind {folder}/etc /etc"
    )
    report = doctor("/run/tensorlease/tensorlease.sock", wrapper=installed)
    report.only_fault("socket")
    assert ", as tensorlease." in report.marked("note")["user"]
    assert triton.grpc_address in report.marked("ok")["triton"]


def test_a_bad_file_is_named_with_its_line_and_the_daemon_still_tried(daemon, vacant, folder):
    file = folder / "bad.yaml"
    file.write_text("upstream:\n  adress: localhost\n")
    report = doctor(daemon.socket, "--config", file)
    assert report.only_fault("config").startswith(f"{file}:2: ")
    assert "registration" in report.marked("ok")
    assert doctor(vacant, "--config", file).marked("ok") == {}


def test_an_instance_name_that_another_daemon_has(make_daemon, triton, vacant, folder):
    make_daemon(config={"instance": folder.name})
    report = doctor(vacant, "--instance", folder.name, "--upstream", triton.grpc_address)
    assert "another daemon already holds" in report.only_fault("instance")


def test_a_stopped_daemon_is_not_blamed_for_its_own_lock_and_port(make_daemon, nowhere):
    daemon = make_daemon(config={"metrics": {"address": nowhere}})
    settings = [
        "--config",
        daemon.directory / "config.yaml",
        "--upstream",
        daemon.triton.grpc_address,
    ]
    daemon.send_signal(signal.SIGSTOP)
    try:
        report = doctor(daemon.socket, *settings)
    finally:
        daemon.send_signal(signal.SIGCONT)
    assert list(report.marked("FAIL")) == ["daemon"]
    daemon.stop()
    assert doctor(daemon.socket, *settings).marked("ok")["metrics"] == f"{nowhere} is free"


@pytest.mark.parametrize("file", ["-", "/dev/stdin"])
def test_settings_from_a_pipe_are_read_once(vacant, nowhere, file):
    report = doctor(vacant, "--config", file, "--upstream", nowhere, stdin="bad_key: 1")
    assert "unknown key 'bad_key'" in report.only_fault("config")
    settings = json.dumps({"upstream": {"address": nowhere}})
    assert nowhere in doctor(vacant, "--config", file, stdin=settings).only_fault("triton")
