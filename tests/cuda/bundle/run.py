#!/usr/bin/env python3
"""Runs tensorlease's GPU checks on this host, and writes one report. Add --help for the flags.

It unpacks the parts that lie beside it, and starts once it has all of them. So they can be brought
one at a time, with a run after each.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# The SHA-256 of each part, by its name. Packing fills this in.
PARTS: dict[str, str] = {}
INCOMPLETE = 3


def working_folder() -> Path:
    """The same for each run of this bundle, and open to the other user that some checks take on."""
    identity = hashlib.sha256(str(PARTS).encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"tensorlease-gpu-{identity}")
    folder.mkdir(mode=0o755, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
        sys.exit(f"run: {folder} is another user's. Remove it, or set TMPDIR.")
    return folder


def unpack(name: str, folder: Path) -> bool:
    """Says whether that part is there now."""
    part, done = Path(__file__).with_name(name), folder / f"{name}.unpacked"
    if part.exists() and not done.exists():
        if hashlib.sha256(part.read_bytes()).hexdigest() != PARTS[name]:
            sys.exit(f"run: {part} is damaged, or is from another bundle. Copy it again.")
        with tarfile.open(part) as archive:
            archive.extractall(folder, filter="data")
        done.touch()
    return done.exists()


def start(folder: Path) -> int:
    paths = [folder / "repo/client-stubs/python/src", folder / "repo/tests", folder / "packages"]
    env = {key: value for key, value in os.environ.items() if not key.startswith("TENSORLEASE_")}
    env.setdefault("HOME", str(folder))
    env |= {
        "BUNDLE": str(folder),
        "PATH": f"{folder}/bin:{env.get('PATH', os.defpath)}",
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, paths), env.get("PYTHONPATH")])),
        "TENSORLEASE_CACHE": str(folder),
    }
    steps = subprocess.Popen([sys.executable, "-m", "cuda.bundle.steps", *sys.argv[1:]], env=env)
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: steps.terminate())
    return steps.wait()


def main() -> int:
    if sys.version_info[:2] != (3, 12):
        sys.exit(f"run: this needs Python 3.12, but {sys.executable} is {sys.version.split()[0]}.")
    os.umask(0o022)
    folder = working_folder()
    if missing := [name for name in PARTS if not unpack(name, folder)]:
        print(f"Still missing: {', '.join(missing)}. Put any of them beside `run`, and run again.")
        return INCOMPLETE
    try:
        return start(folder)
    finally:
        if not {"--keep", "--help"} & set(sys.argv):
            shutil.rmtree(folder)


if __name__ == "__main__":
    sys.exit(main())
