"""The package, installed on a machine with a real systemd, a real Triton and ordinary users."""

import contextlib
import json
import os
import re
import subprocess
import sysconfig

import pytest

from package.machine import Machine
from package.service import MOUNTS, SOCKET, daemon_pid, start_triton, wait_for_health, worker
from support import ROOT, wait_until
from support.debian import output_of
from support.repository import Repository

pytestmark = [
    pytest.mark.skipif(os.geteuid() != 0, reason="booting a machine needs root"),
    pytest.mark.timeout(900),  # The first test may have to download the machine.
]

CONFIG = "/etc/tensorlease/tensorlease.yaml"
SETTINGS = "upstream: {user: triton, http_address: 'localhost:8000'}\n"
# Every unit of the package, with `*` for systemctl to expand.
UNITS = "'tensorlease*.socket' tensorlease.service 'tensorlease@*.service'"


@pytest.fixture(scope="module")
def booted():
    mounts = {
        **MOUNTS,
        "/opt/python": sysconfig.get_path("purelib"),
        "/opt/client": ROOT / "client-stubs/python/src",
    }
    with Machine(mounts) as machine:
        Repository(machine.directory / "models")
        machine.run("useradd --system triton; useradd cam; useradd stranger")
        yield machine


@pytest.fixture(scope="module")
def installed(booted, package):
    """What systemctl said of the service right after the installation."""
    start_triton(booted, "triton", 8001)
    booted.install(package)
    booted.run("usermod --append --groups tensorlease cam")
    return booted.attempt("systemctl is-active tensorlease; systemctl is-enabled tensorlease")


@pytest.fixture
def machine(booted, installed, package):
    """Only the plain service runs, newly started with the settings for this Triton."""
    if not booted.path("/usr/bin/tensorlease").exists():
        booted.install(package)
    # Without the reset, quick tests would reach the socket's limit of five starts in ten seconds.
    booted.run(f"systemctl stop {UNITS}; systemctl reset-failed")
    booted.write(CONFIG, SETTINGS)
    booted.run("systemctl start tensorlease")
    wait_for_health(booted)
    cursor = booted.run("journalctl --lines=0 --show-cursor").split()[-1]
    yield booted
    print(booted.run(f"journalctl --lines=80 --after-cursor='{cursor}'"))
    booted.run("systemctl kill --signal=CONT triton")


@pytest.fixture
def start_load(machine):
    """Starts a worker, as a service of the ordinary user `cam`."""
    with contextlib.ExitStack() as stack:

        def start(unit="cam-lobby", socket=SOCKET):
            python = f"-E PYTHONPATH=/opt/client:/opt/python -E TENSORLEASE_SOCKET={socket} python3"
            return stack.enter_context(worker(machine, python, unit))

        yield start


def documented(page, word):
    """The drop-in with this word that a page of the manual shows."""
    examples = re.findall(r"(?s)```ini\n\[Service\]\n(.*?)```", (ROOT / "docs" / page).read_text())
    return next(example for example in examples if word in example)


@contextlib.contextmanager
def drop_in(machine, settings):
    path = "/run/systemd/system/tensorlease.service.d/test.conf"
    machine.write(path, f"[Service]\n{settings}\n")
    machine.run("systemctl daemon-reload; systemctl restart tensorlease")
    try:
        yield
    finally:
        machine.run(f"rm {path}; systemctl daemon-reload")


def status(machine, socket=SOCKET):
    return json.loads(machine.attempt(f"tensorlease status --json --socket {socket}").stdout)


def wait_for_successor(machine, pid):
    wait_until(lambda: daemon_pid(machine) not in (0, pid), "systemd to start another daemon")


def files(machine):
    folders = machine.path("/dev/shm"), machine.path("/run/tensorlease")
    return sorted(file.name for folder in folders for file in folder.glob("*"))


def fetch(machine, port_and_path):
    program = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
    return machine.run(f"python3 -c '{program}' http://127.0.0.1:{port_and_path}")


def registrations(machine):
    return json.loads(fetch(machine, "8000/v2/systemsharedmemory/status"))


def journal(machine, options=""):
    """What the service's present run has logged."""
    run = machine.show("tensorlease", "InvocationID")
    return machine.run(f"journalctl --output=cat {options} _SYSTEMD_INVOCATION_ID={run}")


def hold_a_request(machine):
    """Stops Triton, with the worker's request inside."""
    machine.run("systemctl kill --signal=STOP triton")
    wait_until(
        lambda: any(lease.get("pins") for lease in status(machine)["leases"]), "a request to hang"
    )


def test_installing_starts_and_enables_the_service(installed):
    assert installed.stdout.split() == ["active", "enabled"]


def test_the_daemon_is_unprivileged_and_locked_down(machine):
    process = machine.run(f"cat /proc/{daemon_pid(machine)}/status")
    assert re.search(rf"Uid:\t{machine.run('id -u tensorlease')}\t", process)
    assert "CapBnd:\t0000000000000000" in process
    assert "Seccomp:\t2" in process
    for unit in ("tensorlease.service", "tensorlease@any.service"):
        print(machine.run(f"systemd-analyze security --threshold=20 {unit}").splitlines()[-1])
    assert (
        machine.run("systemd-analyze verify --man=no tensorlease.service tensorlease@a.service")
        == ""
    )


def test_a_failed_request_has_its_fields_in_the_journal(machine):
    script = (
        "import tensorlease; "
        'client = tensorlease.connect(name="cam" + chr(10) + "PRIORITY=0"); '
        'client.model("identity_int32").infer({"INPUT0": [1]}, parameters={"sequence_id": 1})'
    )
    failed = machine.attempt(f"PYTHONPATH=/opt/client:/opt/python python3 -c '{script}'")
    command = "journalctl --unit=tensorlease --output=json TENSORLEASE_RESULT=refused"
    entry = json.loads(wait_until(lambda: machine.run(command), f"an entry for {failed}"))
    assert entry["TENSORLEASE_MODEL"] == "identity_int32"
    assert entry["TENSORLEASE_SESSION"] == "cam\\x0aPRIORITY=0"
    assert (entry["PRIORITY"], entry["SYSLOG_IDENTIFIER"]) == ("4", "tensorlease")
    assert entry["MESSAGE"].startswith("request to model 'identity_int32'")


def test_systemctl_status_tells_how_it_is(machine, start_load):
    start_load()
    wait_until(lambda: "2 leases" in machine.show("tensorlease", "StatusText"), "the status line")


@pytest.mark.parametrize("socket", ["gRPC", "lane"])
def test_a_client_starts_the_daemon(machine, start_load, socket):
    machine.run("systemctl stop tensorlease.service")
    assert daemon_pid(machine) == 0
    if socket == "lane":
        start_load().assert_undisturbed()
    else:
        machine.run("tensorlease health --live --timeout 1m")
    assert machine.show("tensorlease", "ActiveState") == "active"


def test_members_of_the_group_infer_and_others_are_kept_out(machine, start_load):
    load = start_load()
    load.assert_undisturbed()
    (session,) = status(machine)["sessions"]
    assert session["uid"] == int(machine.run("id -u cam"))
    assert session["unit"] == "cam-lobby.service"
    assert status(machine)["upstream"]["http_in_use"]

    refusal = machine.attempt("runuser -u stranger -- tensorlease status")
    assert refusal.returncode == 2
    assert "no permission" in refusal.stdout
    for path in (load.leases[0], f"{SOCKET}.state"):
        peek = machine.attempt(f"runuser -u stranger -g tensorlease -- cat {path}")
        assert "Permission denied" in peek.stdout


@pytest.mark.parametrize("user", ["root", "cam"])
def test_doctor_finds_nothing_wrong(machine, user):
    machine.run(f"runuser -u {user} -- tensorlease doctor")


def test_the_packaged_settings_need_only_tritons_user(machine):
    machine.run(f"cp /usr/share/doc/tensorlease/examples/tensorlease.yaml {CONFIG}")
    machine.run("systemctl restart tensorlease")
    verdict = machine.attempt("tensorlease doctor")
    assert verdict.returncode == 1
    assert re.search("upstream[.-]user", verdict.stdout)

    machine.run(f"sed -i 's/^  user: ~/  user: triton/' {CONFIG}; systemctl restart tensorlease")
    wait_for_health(machine)
    machine.run("tensorlease doctor")


def test_reload_applies_a_good_file_and_refuses_a_bad_one(machine, start_load):
    def limit():
        return int(status(machine)["memory"][0]["limit_bytes"])

    load, pid = start_load(), daemon_pid(machine)
    machine.write(CONFIG, SETTINGS + "limits: {total: {memory: 3MiB}}\n")
    machine.run("systemctl reload tensorlease")
    wait_until(lambda: limit() == 3 << 20, "the new limit")

    machine.write(CONFIG, SETTINGS + "limits: {total: {memroy: 5MiB}}\n")
    assert not machine.succeeds("systemctl reload tensorlease")
    wait_until(lambda: "Did you mean 'memory'" in journal(machine, "--priority=err"), "the reason")
    assert limit() == 3 << 20
    assert daemon_pid(machine) == pid
    load.assert_undisturbed()


def test_the_drop_in_for_mps_shows_the_daemon_its_pipes(machine):
    pipe = "/tmp/nvidia-mps/control"
    machine.write(pipe, "")
    assert not machine.succeeds(f"test -e /proc/{daemon_pid(machine)}/root{pipe}")
    with drop_in(machine, machine.run("cat /usr/share/tensorlease/gpu/mps.conf")):
        wait_for_health(machine)
        machine.run(f"test -e /proc/{daemon_pid(machine)}/root{pipe}")


def test_the_drop_in_for_one_user_makes_a_client_of_the_daemons_uid(machine):
    unit = "/run/systemd/system/gpu-app.service"
    machine.write(unit, "[Service]\nType=oneshot\nUser=stranger\nExecStart=tensorlease doctor\n")
    machine.run(f"install -D -t {unit}.d /usr/share/tensorlease/gpu/one-user.conf")
    machine.run("systemctl daemon-reload; systemctl start gpu-app")
    assert machine.show("gpu-app", "User") == machine.show("tensorlease", "User")


def test_a_secret_can_be_a_credential_and_metrics_pass_the_sandbox(machine):
    machine.run("umask 077; echo hunter2 >/etc/token")
    secret = "/run/credentials/tensorlease.service/token"
    upstream = {"user": "triton", "headers": {"authorization": {"file": secret}}}
    machine.write(CONFIG, json.dumps({"upstream": upstream, "metrics": {"address": ":9464"}}))
    with drop_in(machine, documented("running.md", "LoadCredential=")):
        wait_for_health(machine)
        machine.run("systemctl reload tensorlease")
        wait_until(lambda: "reloaded" in journal(machine), "the daemon to read its file again")
        assert "tensorlease_" in fetch(machine, "9464/metrics")
        machine.run("runuser -u cam -- tensorlease doctor")


def test_with_one_capability_it_removes_a_dead_programs_file(machine):
    machine.write(CONFIG, SETTINGS + "triton_api: {unlink_files: true}\n")
    register = (
        "from tritonclient.grpc import InferenceServerClient as Client; "
        f'Client("unix://{SOCKET}").register_system_shared_memory("mine", "/mine", 4096)'
    )
    with drop_in(machine, documented("security.md", "CAP_FOWNER")):
        wait_for_health(machine)
        machine.run("umask 0; runuser -u cam -- truncate --size=4096 /dev/shm/mine")
        machine.run(f"PYTHONPATH=/opt/python runuser -u cam -- python3 -c '{register}'")
        wait_until(lambda: "mine" not in files(machine), "the file to go")


def test_the_journal_has_priorities(machine):
    wait_until(lambda: "serves" in journal(machine, "--priority=info..info"), "the greeting")
    assert journal(machine, "--priority=warning") == ""


@pytest.mark.parametrize(
    "command",
    [
        "systemctl restart tensorlease",
        "systemctl restart tensorlease.socket",
        "systemctl kill --signal=USR2 tensorlease",
    ],
)
def test_a_restart_keeps_leases_and_fails_no_request(machine, start_load, command):
    load, pid = start_load(), daemon_pid(machine)
    machine.run(command)
    wait_for_successor(machine, pid)
    load.assert_undisturbed()


def test_kills_keep_leases_however_many_there_are(machine, start_load):
    load = start_load()
    # By default, systemd gives up after five starts.
    for kills in range(1, 7):
        pid = daemon_pid(machine)
        machine.run(f"kill -KILL {pid}")
        wait_for_successor(machine, pid)
        load.assert_undisturbed(errors_allowed=kills)


def test_leases_wait_for_a_bad_file_to_be_mended(machine, start_load):
    load = start_load()
    machine.write(CONFIG, "upstraem:\n")
    assert not machine.succeeds("systemctl restart tensorlease")
    wait_until(lambda: int(machine.show("tensorlease", "NRestarts")) >= 2, "more attempts")
    machine.write(CONFIG, SETTINGS)
    load.assert_undisturbed()


def test_the_watchdog_replaces_a_hung_daemon_but_ignores_a_hung_triton(machine, start_load):
    with drop_in(machine, "WatchdogSec=4s"):
        load, pid = start_load(), daemon_pid(machine)
        hold_a_request(machine)
        wait_until(lambda: not machine.succeeds("tensorlease health"), "Triton to count as down")
        assert daemon_pid(machine) == pid
        machine.run("systemctl kill --signal=CONT triton")
        wait_for_health(machine)
        errors = len(load.report()["errors"])

        machine.run(f"kill -STOP {pid}")
        wait_for_successor(machine, pid)
        assert "Watchdog timeout" in machine.run("journalctl --unit=tensorlease --lines=30")
        load.assert_undisturbed(errors_allowed=errors + 1)


def test_stop_lets_a_request_finish_and_leaves_nothing(machine, start_load):
    load = start_load()
    hold_a_request(machine)
    machine.run("systemctl stop --no-block tensorlease.socket")
    wait_until(lambda: "stopping" in journal(machine), "the daemon to begin stopping")
    assert machine.show("tensorlease", "ActiveState") == "deactivating"

    load.ask()
    machine.run("systemctl kill --signal=CONT triton; systemctl stop tensorlease.socket")
    assert machine.show("tensorlease", "Result") == "success"
    assert load.answer()["errors"] == []
    assert files(machine) == []
    assert registrations(machine) == []


def test_stop_does_not_wait_for_ever(machine, start_load):
    machine.write(CONFIG, SETTINGS + "shutdown_timeout: 100ms\n")
    machine.run("systemctl restart tensorlease")
    start_load()
    hold_a_request(machine)
    machine.run("systemctl stop tensorlease.socket")
    assert machine.show("tensorlease", "Result") == "success"
    assert files(machine) == []


def test_stop_after_a_crash_leaves_no_file(machine, start_load):
    with drop_in(machine, "RestartSec=1h"):
        load = start_load()
        machine.run("systemctl kill --signal=KILL tensorlease")
        wait_until(lambda: machine.show("tensorlease", "SubState") == "auto-restart", "the pause")
        assert all(machine.path(lease).exists() for lease in load.leases)
        machine.run("systemctl stop tensorlease.socket")
        wait_until(lambda: not files(machine), "the sweep")


@pytest.fixture
def instances(machine):
    """The sockets of two instances of the template, each with a Triton of its own."""
    machine.write("/etc/tensorlease/left.yaml", SETTINGS)
    machine.write("/etc/tensorlease/right.yaml", "upstream: {user: triton, address: ':8011'}\n")
    start_triton(machine, "second-triton", 8011)
    machine.run("systemctl enable --now tensorlease@left tensorlease@right")
    yield "/run/tensorlease/left.sock", "/run/tensorlease/right.sock"
    machine.run("systemctl stop second-triton")


def test_instances_keep_to_themselves(machine, instances, start_load):
    left, right = instances
    left_load, right_load = start_load("cam-left", left), start_load("cam-right", right)
    assert status(machine, right)["upstream"]["address"] == "localhost:8011"
    assert [session["unit"] for session in status(machine, left)["sessions"]] == [
        "cam-left.service"
    ]

    machine.run("systemctl stop tensorlease@left.socket")
    assert not any(machine.path(lease).exists() for lease in left_load.leases)
    assert not any("left" in name for name in files(machine))
    right_load.assert_undisturbed()


def next_version_of(package, folder):
    output_of("dpkg-deb", "--raw-extract", package, folder / "tree")
    control = folder / "tree/DEBIAN/control"
    control.write_text(re.sub(r"(?m)^Version: .*", r"\g<0>+next", control.read_text()))
    subprocess.run(["dpkg-deb", "-Znone", "--build", "tree", "next.deb"], cwd=folder, check=True)
    return folder / "next.deb"


def test_an_upgrade_under_load_keeps_leases_and_settings(
    machine, instances, start_load, package, tmp_path
):
    loads = start_load(), start_load("cam-right", instances[1])
    units = "tensorlease", "tensorlease@right"
    pids = [daemon_pid(machine, unit) for unit in units]
    socket = machine.show("tensorlease.socket", "InvocationID")

    machine.install(next_version_of(package, tmp_path))
    for unit, pid, load in zip(units, pids, loads, strict=True):
        assert daemon_pid(machine, unit) not in (0, pid)
        load.assert_undisturbed()
    assert machine.show("tensorlease.socket", "InvocationID") == socket
    assert machine.path(CONFIG).read_text() == SETTINGS


def test_purge_under_load_leaves_nothing(machine, instances, start_load):
    start_load()
    start_load("cam-left", instances[0])
    machine.run("apt-get -qy purge tensorlease")
    assert machine.attempt("pgrep --uid tensorlease").returncode == 1
    assert registrations(machine) == []
    left = machine.run("find /etc /usr /var/lib /run /dev/shm -path '*tensorlease*' ! -type d")
    assert set(left.split()) == {"/etc/tensorlease/left.yaml", "/etc/tensorlease/right.yaml"}
