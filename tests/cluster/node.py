"""A Debian 13 with Docker and Kubernetes installed, in namespaces and cgroups of its own.

It cannot reach the host's network, and whatever runs in it ends with its first process.
"""

import os
import shlex
import signal
import subprocess
from pathlib import Path

from support import wait_until
from support.debian import debian_root
from support.paths import CACHE
from support.process import Server

ADDRESS = "10.200.0.1"
PACKAGES = (
    "ca-certificates,containerd,containernetworking-plugins,curl,docker-buildx,docker-cli,"
    "docker-compose,docker.io,iproute2,iptables,mount,procps,tini"
)
# Seconds. The kubelet's back-off is part of what is waited for.
DEADLINE = 300


def own_cgroups():
    """This process's folder in each hierarchy of cgroup v1, by the option that mounts it."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {
        option: Path("/sys/fs/cgroup", option.removeprefix("name="), path.lstrip("/"))
        for _, option, path in lines
        if option
    }


def _in_cgroups(folders):
    """The prefix that runs a command there. `folders` is for the shell to expand."""
    join = f'for folder in {folders}; do echo 0 >"$folder/cgroup.procs"; done; exec "$@"'
    return ["sh", "-ec", join, "sh"]


class Node(Server):
    def __init__(self):
        super().__init__("node")
        # The node sees this folder as /mnt.
        self.mnt = self.directory / "mnt"
        self.mnt.mkdir()
        self._cgroups = {name: own / self.directory.name for name, own in own_cgroups().items()}
        self._init = None

    def start(self):
        root = debian_root("trixie", PACKAGES)
        self._make_cgroups()
        command = _in_cgroups(shlex.join(map(str, self._cgroups.values())))
        command += ["setpriv", "--pdeathsig=KILL", "unshare", "--kill-child", "--mount", "--pid"]
        command += ["--net", "--uts", "--ipc", "--cgroup", Path(__file__).with_name("boot.sh")]
        command += [root, self.directory, CACHE / "kubernetes", ADDRESS, *self._cgroups]
        self._spawn(command, {})
        self._wait_for_start((self.mnt / "booted").exists)
        self._init = int(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text())
        return self

    def close(self):
        if self._init and self.running:
            os.kill(self._init, signal.SIGKILL)
        self.kill()
        wait_until(lambda: not self.pids(), "the node's processes to end")
        for cgroup in self._cgroups.values():
            for folder, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(folder)
        super().close()

    def pids(self):
        """The host's numbers for all of the node's processes."""
        pids = []
        for folder, _, _ in os.walk(self._cgroups["memory"]):
            try:
                pids += map(int, Path(folder, "cgroup.procs").read_text().split())
            except OSError:
                continue  # Its container has just ended.
        return pids

    def attempt(self, script):
        enter = ["nsenter", f"--target={self._init}", "--all", "--root", "--wd", "env", "-i"]
        enter += ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root"]
        return subprocess.run(
            [*enter, "bash", "-eo", "pipefail", "-c", script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * DEADLINE,
            check=False,
        )

    def run(self, script):
        result = self.attempt(script)
        assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"
        return result.stdout.strip()

    def wait_for(self, script):
        wait_until(lambda: self.attempt(f"sleep 1; {script}").returncode == 0, script, DEADLINE)

    def serve(self, name, command):
        """Starts a server, which logs to /mnt/NAME.log."""
        prefix = shlex.join(_in_cgroups("/sys/fs/cgroup/*"))
        self.run(f"setsid --fork {prefix} {command} &>/mnt/{name}.log")

    def write(self, path, text):
        file = Path(f"/proc/{self._init}/root{path}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def _make_cgroups(self):
        for folder in self._cgroups.values():
            folder.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):
                if (folder / name).exists():
                    (folder / name).write_text((folder.parent / name).read_text())
            # On a busy host, all of the node would otherwise get the time of one process.
            if (folder / "cpu.shares").exists():
                (folder / "cpu.shares").write_text("4096")
