"""The checks of `./dev dist` that take too long for every change. `./dev test-dist` runs them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest

import tensorlease
from api.namespaces import with_own_mounts
from package.service import daemon_pid, wait_for_health, worker
from support import BUILD, ROOT
from support.debian import HOST_RELEASE, output_of
from support.paths import CACHE

RELEASED = "f71c3c5"

pytestmark = pytest.mark.timeout(3600)  # One of them builds the released version.


def unpack_daemon(dist, processor, folder):
    with tarfile.open(next(dist.glob(f"*-{processor}.tar.gz"))) as archive:
        archive.extractall(folder)
    return next(folder.glob("*/bin/tensorlease"))


def write_launcher(path, *command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def on_old_glibc(dist, tmp_path):
    """Starts the daemon in a root with glibc 2.34, the other libraries that it names, and no more.

    libstdc++ is there for the emulated CUDA driver.
    """
    conda, root = CACHE / "glibc-2.34", tmp_path / "root"
    program = unpack_daemon(dist, "x86_64", tmp_path / "unpacked")
    shutil.copytree(conda / "x86_64-conda-linux-gnu/sysroot/lib64", root / "lib64", symlinks=True)
    libraries = [conda / "lib/libgcc_s.so.1", conda / "lib/libstdc++.so.6"]
    for library in libraries + re.findall(r"=> (\S+)", output_of("ldd", program)):
        if not (root / "lib64" / os.path.basename(library)).exists():
            shutil.copy(library, root / "lib64")
    assert "version 2.34" in output_of("chroot", root, "/lib64/libc.so.6")
    shutil.copy(program, root)
    (root / "etc").mkdir()
    shutil.copy("/etc/passwd", root / "etc")
    shared = "/dev", "/proc", "/sys", "/tmp", BUILD
    mounts = [f"mkdir -p {root}{path} && mount --rbind {path} {root}{path}" for path in shared]
    chroot = [*with_own_mounts(*mounts), "chroot", root, "/tensorlease"]
    return write_launcher(tmp_path / "tensorlease", *chroot)


@pytest.fixture
def on_aarch64(dist, tmp_path):
    program = unpack_daemon(dist, "aarch64", tmp_path / "unpacked")
    emulator = ["qemu-aarch64", "-L", CACHE / "root-aarch64"]
    return write_launcher(tmp_path / "tensorlease", *emulator, program)


@pytest.mark.parametrize("http", [False, True], ids=["grpc", "http"])
@pytest.mark.parametrize("launcher", ["on_old_glibc", "on_aarch64"])
def test_it_infers_and_resolves_users(request, monkeypatch, make_daemon, triton, launcher, http):
    monkeypatch.setenv("TENSORLEASE_BIN", str(request.getfixturevalue(launcher)))
    triton.load("simple")
    daemon = make_daemon(http=http, config={"upstream": {"user": "nobody"}})
    with tensorlease.connect(socket=daemon.socket) as client, client.model("simple").lease() as io:
        io["INPUT0"][:], io["INPUT1"][:] = np.arange(16), 2
        assert io.infer()["OUTPUT0"].tolist() == [list(range(2, 18))]
        assert "user:nobody:rw-" in output_of("getfacl", "-p", io.leases[0].path)
        daemon.restart()
        io["INPUT1"][:] = 3
        daemon.wait_for_upstream()
        assert io.infer()["OUTPUT1"].tolist() == [list(range(-3, 13))]
    assert "No fault" in daemon.run("doctor").stdout


def test_on_old_glibc_it_loads_the_cuda_driver(on_old_glibc):
    suite = [sys.executable, "-m", "pytest", "--quiet", "tests/cuda/test_inference.py"]
    subprocess.run(suite, cwd=ROOT, env=os.environ | {"TENSORLEASE_BIN": on_old_glibc}, check=True)


def test_every_form_for_aarch64_has_the_daemon_that_ran(dist, tmp_path):
    program = unpack_daemon(dist, "aarch64", tmp_path / "tarball").read_bytes()
    with zipfile.ZipFile(next(dist.glob("*_aarch64.whl"))) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/scripts/tensorlease"))
        assert wheel.read(name) == program
    (package,) = dist.glob("*_arm64.deb")
    assert output_of("dpkg-deb", "--field", package, "Architecture").strip() == "arm64"
    output_of("dpkg-deb", "--extract", package, tmp_path / "package")
    assert (tmp_path / "package/usr/bin/tensorlease").read_bytes() == program


@pytest.fixture(scope="module")
def released():
    """The released source, with its package in build/. It is cached."""
    source = CACHE / f"released-{RELEASED}"
    if not any(source.glob("build/*.deb")):
        source.mkdir(exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
        subprocess.run(["tar", "--extract"], cwd=source, input=archive, check=True)
        own_daemon = os.environ | {"TENSORLEASE_BIN": ""}
        subprocess.run([source / "dev", "package"], env=own_daemon, check=True)
    return source


@pytest.mark.parametrize("host", [HOST_RELEASE], indirect=True)
def test_the_package_upgrades_the_released_one_with_leases_kept(host, released, portable_deb):
    shutil.copytree(released / "client-stubs/python/src", host.directory / "released")
    host.install(next(released.glob("build/*.deb")))
    host.run("usermod --append --groups tensorlease cam")
    wait_for_health(host)
    with worker(host, "-E PYTHONPATH=/mnt/released /home/cam/venv/bin/python") as load:
        before = daemon_pid(host)
        assert "1 upgraded" in host.install(portable_deb)
        assert daemon_pid(host) not in (0, before)
        assert "libgrpc" not in host.run(f"cat /proc/{daemon_pid(host)}/maps")
        load.assert_undisturbed()
    host.run("apt-get -qy purge tensorlease")
