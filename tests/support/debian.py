"""Root file systems of Debian, from the host's source of packages."""

import fcntl
import platform
import subprocess
import tempfile
import zlib
from pathlib import Path

from support.paths import CACHE

HOST_RELEASE = platform.freedesktop_os_release()["VERSION_CODENAME"]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def debian_root(release: str, packages: str) -> Path:
    """A minimal system with `packages`, which commas separate. It is cached: do not change it."""
    root = CACHE / f"machine-{release}-{zlib.crc32(packages.encode()):08x}"
    with (CACHE / "machine.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                _bootstrap(release, packages, Path(folder)).rename(root)
    return root


def _bootstrap(release: str, packages: str, folder: Path) -> Path:
    ours = f"Codename: {HOST_RELEASE}"
    sources = output_of("apt-get", "indextargets", "--format=$(REPO_URI)", ours)
    assert sources, f"apt knows no source for {HOST_RELEASE}: run apt-get update"
    download_settings = folder / "apt.conf"
    download_settings.write_text(output_of("apt-config", "dump", "--no-empty", "Acquire"))
    options = ["--variant=apt", f"--include={packages}", "--dpkgopt=force-unsafe-io"]
    options += [f"--aptopt={download_settings}", "--quiet"]
    root = folder / "root"
    output_of("unshare", "--mount", "mmdebstrap", *options, release, root, sources.split()[0])
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    return root
