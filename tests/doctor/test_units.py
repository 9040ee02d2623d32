"""Doctor looks at the daemon that the package's units would run. /etc and /run are its own."""

import json
import os

import pytest

from api.namespaces import with_own_mounts
from doctor.report import DOWN, STRANGER, WELL, doctor, needs_root
from service.supervisor import listen
from support.process import reserve_port

pytestmark = needs_root


@pytest.fixture
def name(folder):
    """The instance."""
    return folder.name


@pytest.fixture
def installed(folder, name, triton):
    """Writes the instance's file, and gives a wrapper that looks like a host with the package."""
    for made in "etc/tensorlease", "run/systemd/system", "run/tensorlease":
        (folder / made).mkdir(parents=True)
    os.chown(folder / "run/tensorlease", STRANGER, STRANGER)
    (folder / "etc/passwd").write_text(f"tensorlease:x:{STRANGER}:{STRANGER}::/:/bin/false\n")
    settings = {"upstream": {"address": triton.grpc_address}, "instance": f"{name}-ignored"}
    (folder / f"etc/tensorlease/{name}.yaml").write_text(json.dumps(settings))
    return with_own_mounts(f"mount --bind {folder}/run /run", f"mount --bind {folder}/etc /etc")


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--socket", "/run/tensorlease/{}.sock"),
        ("--config", "/etc/tensorlease/{}.yaml"),
        ("--instance", "{}"),
    ],
)
def test_socket_file_and_name_each_lead_to_the_others(installed, make_daemon, name, flag, value):
    make_daemon(config={"instance": name}, uid=STRANGER)
    report = doctor(None, flag, value.format(name), wrapper=installed)
    assert report.marked("ok")["config"] == f"/etc/tensorlease/{name}.yaml is valid"
    assert f"holds /dev/shm/tensorlease.{name}.lock" in report.only_fault("instance")
    absence = report.marked("FAIL")["socket"]
    assert f"'/run/tensorlease/{name}.sock'" in absence
    assert f"systemctl start tensorlease@{name}`" in absence


def test_a_running_instance_is_found_by_its_name(installed, daemon, folder, name):
    (folder / f"run/tensorlease/{name}.sock").symlink_to(daemon.socket)
    (folder / f"run/tensorlease/{name}.sock.lane").symlink_to(daemon.lane)
    report = doctor(None, "--instance", name, wrapper=installed)
    assert report.status == WELL
    assert "is ignored" not in report.text


def test_without_systemd_the_file_names_the_socket(installed, folder, name):
    (folder / "run/systemd/system").rmdir()
    file = folder / f"etc/tensorlease/{name}.yaml"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"socket": f"{folder}/own.sock"}))
    report = doctor(None, "--config", f"/etc/tensorlease/{name}.yaml", wrapper=installed)
    assert f"{folder}/own.sock" in report.only_fault("socket")


def test_a_held_socket_does_not_hide_why_no_daemon_starts(installed, make_daemon, folder, name):
    make_daemon(config={"instance": name}, uid=STRANGER)
    socket = folder / f"run/tensorlease/{name}.sock"
    file = folder / f"etc/tensorlease/{name}.yaml"
    with listen(socket), reserve_port() as port:
        os.chown(socket, STRANGER, STRANGER)
        port.listen()
        metrics = {"address": f"127.0.0.1:{port.getsockname()[1]}"}
        file.write_text(json.dumps(json.loads(file.read_text()) | {"metrics": metrics}))
        report = doctor(None, "--instance", name, wrapper=installed)
    faults = report.marked("FAIL")
    assert (report.status, list(faults)) == (DOWN, ["daemon", "instance", "metrics"])
    assert "journalctl -u 'tensorlease*'" in faults["daemon"]
    assert faults["metrics"].startswith(f"cannot serve metrics on {metrics['address']}")


def test_a_unit_without_its_file(installed, folder, name, triton):
    (folder / f"etc/tensorlease/{name}.yaml").unlink()
    socket = f"/run/tensorlease/{name}.sock"
    with listen(f"{folder}{socket}"):
        report = doctor(
            None, "--socket", socket, "--upstream", triton.grpc_address, wrapper=installed
        )
    assert f"needs /etc/tensorlease/{name}.yaml" in report.marked("FAIL")["config"]
