"""A small Debian with systemd as process 1.

It has its own processes, users, network and /dev/shm, and what it writes to its root goes with it.
"""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from support import DEADLINE, wait_until
from support.debian import HOST_RELEASE, debian_root, output_of
from support.process import Server

# Python is for the client, and libstdc++ for Triton and NumPy. apt has to bring the rest.
BASE_PACKAGES = "systemd,libpam-systemd,dbus,passwd,python3-venv,libstdc++6"

# The machine gets a cgroup of its own, and nspawn's files stay out of the host's /run.
ENCLOSURE = """
    echo $$ >"$0/cgroup.procs"
    exec setpriv --pdeathsig=KILL unshare --cgroup --pid --kill-child --mount-proc sh -ec '
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        mount -t tmpfs tmpfs /run
        exec "$@"' sh "$@"
"""


def base_system(release=HOST_RELEASE):
    # `Machine.install` can fetch only the host's release.
    packages = BASE_PACKAGES if release == HOST_RELEASE else f"{BASE_PACKAGES},procps"
    return debian_root(release, packages)


def _own_cgroup():
    mount = output_of("findmnt", "--noheadings", "--types=cgroup2", "--output=TARGET").split()[0]
    path = Path("/proc/self/cgroup").read_text().split("0::/")[-1].strip()
    return Path(mount, path)


class Machine(Server):
    """`mounts` maps paths in the machine to the host's folders, which it can only read."""

    def __init__(self, mounts, release=HOST_RELEASE):
        super().__init__("machine")
        self._root = base_system(release)
        self._mounts = {**mounts, "/mnt": self.directory}
        self._cgroup = _own_cgroup() / self.directory.name
        self._init = None

    def start(self):
        command = ["systemd-nspawn", f"--directory={self._root}", "--volatile=overlay", "--boot"]
        command += ["--private-network", "--register=no", "--keep-unit", "--console=read-only"]
        command += ["--link-journal=no", "--resolv-conf=off", "--timezone=off"]
        command += [f"--bind-ro={outside}:{inside}" for inside, outside in self._mounts.items()]
        self._cgroup.mkdir()
        env = {"SYSTEMD_NSPAWN_LOCK": "0", "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"}
        self._spawn(["sh", "-ec", ENCLOSURE, self._cgroup, *command], env)
        self._wait_for_start(self._find_init)
        self._wait_for_start(lambda: self.succeeds("systemctl is-active multi-user.target"))
        return self

    def close(self):
        if self._init and self.running:
            os.kill(self._init, signal.SIGKILL)
            self.wait()
        super().close()
        if self._cgroup.exists():
            events = self._cgroup / "cgroup.events"
            wait_until(lambda: "populated 0" in events.read_text(), "the machine to be gone")
            for folder, _, _ in os.walk(self._cgroup, topdown=False):
                os.rmdir(folder)

    def command(self, script):
        """The host's command that runs a shell script in the machine, as root."""
        enter = ["nsenter", f"--target={self._init}", "--all", "--root", "--wd"]
        return [*enter, "env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "sh", "-ec", script]

    def attempt(self, script):
        return subprocess.run(
            self.command(script),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=4 * DEADLINE,
            check=False,
        )

    def succeeds(self, script):
        return self.attempt(script).returncode == 0

    def run(self, script):
        result = self.attempt(script)
        assert result.returncode == 0, f"{script}: status {result.returncode}\n{result.stdout}"
        return result.stdout.strip()

    def path(self, path):
        """Where the host sees one of the machine's files."""
        return Path(f"/proc/{self._init}/root{path}")

    def write(self, path, text):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)

    def show(self, unit, name):
        return self.run(f"systemctl show --value --property={name} {unit}")

    def install(self, package):
        """The machine has no network, so the host's apt fetches what the package lacks there."""
        folder = Path(tempfile.mkdtemp(dir=self.directory))
        status = shutil.copy(self.path("/var/lib/dpkg/status"), folder)
        settings = {
            "Dir::State::status": status,
            "Dir::State::extended_states": folder / "extended_states",
            "Dir::Cache": folder,
            "Dir::Cache::archives": folder,
            "Debug::NoLocking": "true",
            "APT::Sandbox::User": "root",
        }
        apt_get = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        output_of(*apt_get, "install", "--download-only", "--no-install-recommends", package)
        shutil.copy(package, folder)
        return self.run(
            f"DEBIAN_FRONTEND=noninteractive apt-get -qy install /mnt/{folder.name}/*.deb"
        )

    def _find_init(self):
        for listing in self._cgroup.glob("*/init.scope/cgroup.procs"):
            self._init = next(map(int, listing.read_text().split()), None)
        return self._init
