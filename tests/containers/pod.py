"""Runs the containers of a Kubernetes pod as Linux namespaces, as its manifest describes them.

Each has its own processes, a read-only root, and the user, groups and volumes of the manifest. They
share a network that is not the host's. The host's programs stand in for the images.
"""

import os
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from containers.manifests import by_name
from support import DEADLINE, ROOT, daemon_binary, wait_until
from support.paths import SHM, TRITON_ENVIRONMENT
from support.process import Server, as_user
from support.repository import Repository

TRITON = "lib/*/site-packages/pytriton/tritonserver/bin"
# The one process of the pod itself, which keeps its network.
PAUSE = ["bwrap", "--die-with-parent", "--unshare-net", "--dev-bind", "/", "/", "sleep", "infinity"]


def only_child(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children")
    return int(wait_until(children.read_text, "a process to start"))


def image():
    """bwrap's arguments for a root that has Triton, the daemon and the Python client."""
    contents = {
        "/usr": "/usr",
        "/etc/hosts": "/etc/hosts",
        "/opt/bin/tensorlease": daemon_binary(),
        "/opt/triton": TRITON_ENVIRONMENT,
        "/opt/python": sysconfig.get_path("purelib"),
        "/opt/client": ROOT / "client-stubs/python/src",
        "/opt/tests": ROOT / "tests/package",
    }
    triton = next(TRITON_ENVIRONMENT.glob(TRITON)).relative_to(TRITON_ENVIRONMENT)
    arguments = ["--proc", "/proc", "--dev", "/dev", "--clearenv"]
    arguments += ["--setenv", "PATH", f"/opt/bin:/opt/triton/{triton}:/usr/bin"]
    arguments += ["--setenv", "PYTHONPATH", "/opt/client:/opt/python"]
    arguments += ["--setenv", "OPENBLAS_NUM_THREADS", "1"]
    for folder in ("/etc", "/opt", "/opt/bin", "/run"):
        arguments += ["--dir", folder]
    for folder in ("bin", "lib", "lib64"):
        arguments += ["--symlink", f"usr/{folder}", f"/{folder}"]
    for inside, outside in contents.items():
        arguments += ["--ro-bind", outside, inside]
    return arguments


class Pod(Server):
    def __init__(self, resources):
        super().__init__("pod")
        self.spec = resources["Deployment"]["spec"]["template"]["spec"]
        self.containers = by_name(self.spec["initContainers"] + self.spec["containers"])
        self._memory = Path(tempfile.mkdtemp(prefix="pod-", dir=SHM))
        self.volumes = {}
        for volume in self.spec["volumes"]:
            folder = self.volumes[volume["name"]] = self._memory / volume["name"]
            if "persistentVolumeClaim" in volume:
                Repository(folder)
                continue
            folder.mkdir()
            folder.chmod(0o1777)
            if "configMap" in volume:
                for name, text in resources["ConfigMap"]["data"].items():
                    (folder / name).write_text(text)

    def start(self):
        self._spawn(PAUSE, {})
        self._pause = only_child(self.pid)
        wait_until(lambda: Path(f"/proc/{self._pause}/comm").read_text() == "sleep\n", "the pod")
        return self

    def close(self):
        super().close()
        shutil.rmtree(self._memory)

    def command(self, name, arguments):
        """The host's command that runs `arguments` as process 1 of a new container."""
        container = self.containers[name]
        command = ["nsenter", f"--target={self._pause}", "--net", "bwrap", "--die-with-parent"]
        command += ["--unshare-pid", "--as-pid-1", *image()]
        for mount in container["volumeMounts"]:
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            command += [kind, self.volumes[mount["name"]], mount["mountPath"]]
        groups = self.spec["securityContext"]["supplementalGroups"]
        user = as_user(container["securityContext"]["runAsUser"], groups)
        return [*command, "--remount-ro", "/", *user, "--no-new-privs", *arguments]

    def run(self, name, *arguments):
        command = self.command(name, arguments)
        return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)

    def passes(self, name, probe):
        return self.run(name, *self.containers[name][probe]["exec"]["command"]).returncode == 0


class Sidecar(Server):
    def __init__(self, pod, name, arguments):
        super().__init__(name)
        self._pod, self._arguments = pod, arguments

    def start(self):
        self._spawn(self._pod.command(self.name, self._arguments), {})
        self._wait_for_start(lambda: self._pod.passes(self.name, "startupProbe"))
        return self

    def end(self, number=signal.SIGTERM):
        """Signals the container's process 1, as the kubelet does, and returns its status."""
        os.kill(only_child(self.pid), number)
        return self.wait()
