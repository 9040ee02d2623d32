"""The route to real GPUs, tried on the emulated driver."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cuda.bundle.pack import GLIBC_PARTS, MOST_BYTES, PACKAGES, shared_libraries
from cuda.bundle.steps import Step, run_steps
from cuda.harness.emulation import LIBRARIES, Emulation
from support import DEADLINE
from support.paths import CACHE

PYTHON = CACHE / "gpu-bundle/python"
PATIENCE = "--patience=20"
REST_OF_GLIBC = ("libresolv.so.2", "libutil.so.1")
# Some of what each step must report on the emulated driver.
FACTS = {
    "host": ["EMULATED", "GPUs: .*GPU-e001"],
    "doctor": ["ok +gpu-handle", "No fault", "right on a cuda lease: yes", "host lease: yes"],
    "users": ["uid 0 opens memory of uid 0: yes", "uid 0 opens memory of uid 54321: no: cuIpcOpen"],
    "namespaces": ["inside another PID namespace: yes", "from outside another PID namespace: yes"],
    "restart-driver": ["no GPU visible: no: .*NO_DEVICE", "once a GPU is: yes"],
    "sandbox": ["what it should: True", "under the unit's filters: yes"],
    "kill-daemon": [r"adds one to \[1\]: \[2", "Triton lives: True", "new GPU lease: yes"],
    "suite": ["PASSED.*of_another_user", "PASSED.*test_cpp_client", "PASSED.*test_kernel"],
    "benchmark": ["19 MB: GPU lease .* inline", "x the faster region", "x faster than inline"],
    "cleanup": ["killed_in_mid_inference.* PASSED"],
    "chaos": ["1 passed"],
}
# Runs in new namespaces: brings loopback up, lends the bare host some folders, and enters it.
ENTER = """
import fcntl, os, socket, struct, subprocess, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
root, *command = sys.argv[1:]
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
for folder in ("/dev", "/proc"):
    subprocess.run(["mount", "--rbind", folder, root + folder], check=True)
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", root + "/dev/shm"], check=True)
os.chroot(root)
os.chdir("/")
os.execv(command[0], command)
"""


def on_hardware(env, *flags):
    command = [sys.executable, "-m", "cuda.on_hardware", *flags]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


class BareHost:
    """A root folder with a shell, Python 3.12 with NumPy, and the emulated driver."""

    def __init__(self, root):
        self.root = root
        root.chmod(0o755)
        tools = [shutil.which(name) for name in ("sh", "bash", "env")]
        copies = {f"usr/bin/{Path(tool).name}": tool for tool in tools}
        libraries = shared_libraries([*tools, LIBRARIES / "libcuda.so.1"])
        libc = next(path for path in libraries if path.name == "libc.so.6")
        libraries |= {libc.with_name(name) for name in GLIBC_PARTS + REST_OF_GLIBC}
        copies |= {str(path.relative_to("/")): path for path in libraries}
        for name, source in copies.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, root / name)
        (root / "bin").symlink_to("usr/bin")
        shutil.copytree(PYTHON, root / "opt/python", symlinks=True)
        for name in "numpy", "numpy.libs":
            shutil.copytree(
                PACKAGES / name, root / "opt/python/lib/python3.12/site-packages" / name
            )
        for name in "dev", "proc", "tmp", "gpu", "brought":
            (root / name).mkdir()
        (root / "tmp").chmod(0o1777)
        self.emulation = Emulation(root / "gpu")
        self.env = {
            "PATH": "/opt/python/bin:/usr/bin",
            "EMULATED_CUDA_DIR": "/gpu",
            "LD_LIBRARY_PATH": "/gpu/lib",
        }

    def run(self, *command):
        enter = [
            shutil.which("unshare"),
            "--mount",
            "--net",
            sys.executable,
            "-c",
            ENTER,
            self.root,
        ]
        return subprocess.run([*enter, *command], env=self.env, capture_output=True, text=True)

    def run_in_gvisor(self, *command):
        state = self.root.with_name("runsc")
        process = {"args": command, "cwd": "/", "env": [f"{k}={v}" for k, v in self.env.items()]}
        spec = {
            "ociVersion": "1.0.0",
            "process": process,
            "root": {"path": str(self.root)},
            "linux": {"namespaces": [{"type": "network"}]},
        }
        state.mkdir(exist_ok=True)
        (state / "config.json").write_text(json.dumps(spec))
        runsc = ["runsc", f"--root={state}", "--network=none", "--ignore-cgroups"]
        runsc.append("--overlay2=none")  # Or later releases keep the report to themselves.
        return subprocess.run(
            [*runsc, "run", f"--bundle={state}", "bundle"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    def report(self):
        """What each step printed."""
        pieces = re.split(r"(?m)^##### (.*)\n", (self.root / "gpu-report.txt").read_text())
        return dict(zip(pieces[1::2], pieces[2::2], strict=True))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("a bare host needs root")
    if not PYTHON.exists():
        pytest.skip("the rehearsal's Python 3.12 needs micromamba")
    folder = tmp_path_factory.mktemp("bundle")
    made = on_hardware({"PYTHONPATH": os.pathsep.join(sys.path)}, "--bundle", folder)
    assert made.returncode == 0, made.stderr
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def host(bundle, tmp_path):
    (tmp_path / "host").mkdir()
    yield BareHost(tmp_path / "host")
    shutil.rmtree(tmp_path / "host")


def test_without_a_gpu_the_run_fails_and_says_what_to_do(cuda, emulation):
    result = on_hardware(cuda.env(visible=[]))

    assert result.returncode == 1
    assert "CUDA_ERROR_NO_DEVICE" in result.stderr
    assert "--bundle" in result.stderr


def test_the_report_is_whole_though_steps_hang_crash_or_fail(tmp_path):
    def step(name, code, seconds=DEADLINE, **options):
        return Step(
            name, seconds, ["-c", f"import os, time; print('in {name}'); {code}"], **options
        )

    probes = [
        step("hangs", "time.sleep(3600)", 0.2, is_probe=True),
        step("crashes", f"os.kill(os.getpid(), {int(signal.SIGKILL)})", is_probe=True),
    ]
    path = tmp_path / "report"
    assert run_steps([*probes, step("passes", "pass")], path)
    assert re.search(
        r"(?s)in crashes.*in passes.*summary\nhangs +hung.*crashes +crashed.*passes +ok",
        path.read_text(),
    )
    assert not run_steps([step("fails", "exit(1)"), step("passes", "pass")], path)
    assert re.search(r"fails +failed.*\npasses +ok", path.read_text())
    assert not run_steps([step("late", "pass")], path, patience=0)
    assert re.search("late +not run", path.read_text())


@pytest.mark.timeout(1200)
def test_the_bundle_is_brought_part_by_part_and_runs_on_a_bare_host(bundle, host):
    assert all(file.stat().st_size <= MOST_BYTES for file in bundle.iterdir())
    shutil.copy(bundle / "run", host.root / "brought")
    parts = sorted(bundle.glob("*.tar.gz"))
    (host.root / "brought" / parts[0].name).write_bytes(b"cut short")
    assert "damaged" in host.run("/brought/run").stderr
    for part in parts:
        brought = Path(shutil.copy(part, host.root / "brought"))
        result = host.run("/brought/run", PATIENCE, "-k", "not thousand")
        brought.unlink()
        assert ("Still missing" in result.stdout) == (part != parts[-1]), result

    report = host.report()
    print(*report.values())
    assert result.returncode == 0, result
    assert all(line.split()[1] == "ok" for line in report["summary"].splitlines())
    for step, facts in FACTS.items():
        for fact in facts:
            assert re.search(fact, report[step]), fact
    assert not host.emulation.take_violations()
    assert not list((host.root / "tmp").glob("tensorlease-gpu-*"))


@pytest.mark.timeout(1200)
def test_the_bundle_starts_under_gvisor(bundle, host):
    shutil.copytree(bundle, host.root / "brought", dirs_exist_ok=True)
    result = host.run_in_gvisor("/brought/run", PATIENCE, "--only", "doctor")
    assert result.returncode == 0, result
    for fact in FACTS["doctor"]:
        assert re.search(fact, host.report()["doctor"]), host.report()
