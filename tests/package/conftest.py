import fcntl
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from package.machine import Machine
from package.service import MOUNTS, start_triton
from support import ROOT, daemon_binary
from support.debian import HOST_RELEASE, output_of
from support.repository import Repository


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """The result of `./dev package`, made once for all workers."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    with (folder / "package.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.deb")):
            built_already = {**os.environ, "TENSORLEASE_BIN": str(daemon_binary())}
            subprocess.run([ROOT / "dev", "package", folder], env=built_already, check=True)
    (file,) = folder.glob("*.deb")
    return file


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """The result of `./dev dist`: for this processor, unless `./dev test-dist` has made it all."""
    if made := os.environ.get("TENSORLEASE_TEST_DIST"):
        return Path(made)
    if HOST_RELEASE != "bookworm":
        pytest.skip("./dev dist needs Debian 12")
    folder = tmp_path_factory.mktemp("dist")
    folder.chmod(0o755)
    subprocess.run([ROOT / "dev", "dist", "--into", folder, platform.machine()], check=True)
    return folder


@pytest.fixture(scope="session")
def portable_deb(dist):
    return next(dist.glob(f"*_{output_of('dpkg', '--print-architecture').strip()}.deb"))


def pytest_generate_tests(metafunc):
    if "host" in metafunc.fixturenames and not any(metafunc.definition.iter_markers("parametrize")):
        releases = os.environ.get("TENSORLEASE_TEST_SYSTEMS", HOST_RELEASE).split()
        metafunc.parametrize("host", releases, indirect=True, scope="module")


@pytest.fixture(scope="module")
def host(request, dist):
    """A machine with Triton running as root, and the wheels in the environment ~cam/venv."""
    if os.geteuid() != 0:
        pytest.skip("booting a machine needs root")
    with Machine({**MOUNTS, "/opt/dist": dist}, request.param) as machine:
        Repository(machine.directory / "models")
        start_triton(machine, "triton", 8001, user="root")
        # The machine has no network, so the client's dependencies are fetched for it.
        version = machine.run("python3 --version").split()[1]
        download = [sys.executable, "-m", "pip", "download", "--only-binary=:all:"]
        download += [f"--python-version={version}", f"--dest={machine.directory}/wheels"]
        download += [f"--constraint={ROOT}/scripts/requirements/versions.txt"]
        output_of(*download, "numpy==2.4.6", *dist.glob("*-any.whl"))
        machine.run(
            "useradd --create-home cam; cd /home/cam; runuser -u cam -- python3 -m venv venv; "
            "runuser -u cam -- venv/bin/pip install --no-compile --no-index "
            "--find-links=/opt/dist --find-links=/mnt/wheels tensorlease tensorlease-daemon"
        )
        yield machine


@pytest.fixture
def session(host):
    """That machine, while the systemd of `cam` runs."""
    host.run("systemctl start user@$(id -u cam)")
    yield host
    host.run("systemctl stop user@$(id -u cam) user-runtime-dir@$(id -u cam)")
