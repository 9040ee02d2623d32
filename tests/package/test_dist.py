"""What `./dev dist` makes, installed as the manual says on a machine with no compiler."""

import os
import platform
import re
import subprocess
import tarfile
import zipfile

import pytest

from package.service import daemon_pid, wait_for_health, worker
from support import ROOT, wait_until
from support.debian import output_of

PROCESSOR = platform.machine()
TARBALL = f"/opt/dist/tensorlease-*-{PROCESSOR}.tar.gz"
PYTHON = "/home/cam/venv/bin/python"

pytestmark = pytest.mark.timeout(900)  # The first tests link, pack and download.


def as_cam(script):
    """As from cron: with a home, but no session."""
    return f"cd /home/cam; runuser -u cam -- sh -ec '{script}'"


def in_session(script):
    return as_cam(f"export XDG_RUNTIME_DIR=/run/user/$(id -u); {script}")


def wait_for_doctor(machine, program):
    wait_until(lambda: machine.succeeds(as_cam(f"{program} health")), "the daemon")
    return machine.run(as_cam(f"{program} doctor"))


def test_every_file_has_its_checksum(dist):
    checked = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=dist, text=True)
    names = set(re.findall(r"(?m)^(.*): OK$", checked))
    assert names == {file.name for file in dist.iterdir()} - {"SHA256SUMS"}


def test_each_form_has_the_notices_of_every_archive_that_was_linked(dist, portable_deb):
    with zipfile.ZipFile(next(dist.glob(f"*_{PROCESSOR}.whl"))) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/licenses/NOTICES"))
        notices = wheel.read(name).decode()
    with tarfile.open(next(dist.glob(f"*-{PROCESSOR}.tar.gz"))) as archive:
        (name,) = (name for name in archive.getnames() if name.endswith("/NOTICES"))
        assert archive.extractfile(name).read().decode() == notices
    assert "/doc/tensorlease/NOTICES" in output_of("dpkg-deb", "--contents", portable_deb)

    inputs = (ROOT / "build/portable/inputs.d").read_text()
    archives = {os.path.realpath(path) for path in re.findall(r"(?<!\S)/\S*\.a\b", inputs)}
    archives = {path for path in archives if path.startswith("/usr/lib/")}
    owners = set(re.findall(r"(?m)^([^:]+):", output_of("dpkg-query", "--search", *archives)))
    # The licences of the compiler's and the C library's own parts ask for no notice.
    owners = {name for name in owners if not re.match(r"lib(c6|gcc-|stdc\+\+)", name)}
    assert "libssl-dev" in owners
    assert owners <= set(re.findall(r"(?m)^==== (.*) ====$", notices))
    assert "TERMS AND CONDITIONS FOR USE, REPRODUCTION, AND DISTRIBUTION" in notices


def test_the_wheels_serve_and_infer_with_no_root_and_no_settings(host):
    host.run("systemd-run --collect --unit=by-hand --uid=cam /home/cam/venv/bin/tensorlease serve")
    try:
        report = wait_for_doctor(host, "venv/bin/tensorlease")
        assert "connected to /home/cam/.tensorlease/tensorlease.sock as cam" in report
        with worker(host, PYTHON) as load:
            load.assert_undisturbed()
    finally:
        host.run("systemctl stop by-hand")


def test_the_wheels_user_unit_restarts_with_leases_kept(session):
    (steps,) = re.findall(
        r"(?s)```sh\n(mkdir .*?)\nloginctl", (ROOT / "docs/install.md").read_text()
    )
    session.run(in_session(f". venv/bin/activate; {steps}"))
    try:
        assert "connected to /run/user/" in wait_for_doctor(session, "venv/bin/tensorlease")
        with worker(session, PYTHON) as load:
            session.run(in_session("systemctl --user restart tensorlease"))
            load.assert_undisturbed()
    finally:
        session.run(in_session("systemctl --user disable --now tensorlease; rm -r .local"))


def test_the_tarball_installs_upgrades_and_goes_for_a_user(session):
    pid = in_session("systemctl --user show --value --property=MainPID tensorlease")
    session.run(in_session(f"tar xf {TARBALL}; tensorlease-*/install"))
    try:
        wait_for_doctor(session, ".local/bin/tensorlease")
        with worker(session, PYTHON) as load:
            before = session.run(pid)
            session.run(in_session("tensorlease-*/install"))
            assert session.run(pid) not in ("0", before)
            load.assert_undisturbed()
    finally:
        session.run(in_session("tensorlease-*/install --remove"))
    assert session.run("find /home/cam/.local /home/cam/.config /dev/shm ! -type d") == ""


def test_the_tarball_installs_upgrades_and_goes_for_root(host):
    config = "/etc/tensorlease/tensorlease.yaml"
    host.run(f"cd /root; tar xf {TARBALL}; tensorlease-*/install")
    try:
        host.run("usermod --append --groups tensorlease cam; systemctl is-enabled tensorlease")
        assert "connected to /run/tensorlease/" in wait_for_doctor(host, "tensorlease")
        with worker(host, PYTHON) as load:
            host.write(config, "log_level: debug\n")
            before = daemon_pid(host)
            host.run("/root/tensorlease-*/install")
            assert daemon_pid(host) not in (0, before)
            load.assert_undisturbed()
    finally:
        host.run("/root/tensorlease-*/install --remove")
    left = host.run("find /etc /usr /run /dev/shm -path '*tensorlease*' ! -type d")
    assert left == config
    assert host.run(f"cat {config}; rm {config}") == "log_level: debug"


def test_the_package_needs_no_further_library(host, portable_deb):
    try:
        assert "Setting up lib" not in re.sub(".*libproc.*", "", host.install(portable_deb))
        host.run("usermod --append --groups tensorlease cam")
        wait_for_health(host)
        host.run(as_cam("tensorlease doctor"))
        with worker(host, PYTHON) as load:
            load.assert_undisturbed()
        refusal = host.attempt(f"cd /root; tar xf {TARBALL}; tensorlease-*/install")
        assert "a package has installed" in refusal.stdout
    finally:
        host.run("apt-get -qy purge tensorlease")
