"""The route to real GPUs, tried on the emulated driver."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cuda.harness.bundle import shared_libraries
from cuda.harness.emulation import LIBRARIES

ISOLATED = ["unshare", "--map-root-user", "--mount", "--net"]
# Runs in those namespaces: brings loopback up, lends the bare host some folders, and enters it.
ENTER = """
import fcntl, os, socket, struct, subprocess, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
root, emulation, *command = sys.argv[1:]
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
for folder in ("/dev", "/proc", emulation):
    os.makedirs(root + folder)
    subprocess.run(["mount", "--rbind", folder, root + folder], check=True)
os.chroot(root)
os.chdir("/")
os.execv(command[0], command)
"""


def on_hardware(env, *flags):
    command = [sys.executable, "-m", "cuda.on_hardware", *flags]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def make_bare_host(root):
    """A root folder with a shell, a few of its tools and the driver, and nothing else."""
    tools = [shutil.which(name) for name in ("sh", "dirname", "gzip", "mktemp", "rm", "tar")]
    copies = {f"bin/{Path(tool).name}": tool for tool in tools}
    copies |= {str(path.relative_to("/")): path for path in shared_libraries(tools)}
    copies["driver/libcuda.so.1"] = LIBRARIES / "libcuda.so.1"
    for name, source in copies.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / name)
    (root / "tmp").mkdir()


def test_without_a_gpu_the_run_fails_and_says_what_to_do(cuda, emulation):
    result = on_hardware(cuda.env(visible=[]))

    assert result.returncode == 1
    assert "CUDA_ERROR_NO_DEVICE" in result.stderr
    assert "--bundle" in result.stderr


@pytest.mark.timeout(900)
def test_the_bundle_runs_on_a_host_with_no_network_triton_or_python(cuda, emulation, tmp_path):
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make namespaces here")
    make_bare_host(tmp_path)
    made = on_hardware(cuda.env(), "--bundle", tmp_path / "bundle")
    assert made.returncode == 0, made.stderr
    assert sum(file.stat().st_size for file in (tmp_path / "bundle").iterdir()) < 64 << 20

    enter = [*ISOLATED, sys.executable, "-c", ENTER, tmp_path, emulation.folder]
    result = subprocess.run(
        [*enter, "/bundle/run", "-v", "-k", "not thousand"],
        env=emulation.env | {"LD_LIBRARY_PATH": "/driver", "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stdout + result.stderr
    assert all(device in result.stdout for device in cuda.devices)
    for test in ("four_leases", "killed_in_mid_inference", "in_reverse"):
        assert re.search(f"{test}.* PASSED", result.stdout), result.stdout
    assert emulation.count("cuMemcpyDtoD"), "the stand-in should copy on the device"
    assert not list((tmp_path / "tmp").glob("tmp.*")), "the bundle should clean up after itself"
