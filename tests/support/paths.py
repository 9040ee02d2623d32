"""Where the checkout, its build and the installed Triton are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TENSORLEASE_BUILD", ROOT / "build")).absolute()
CACHE = Path(os.environ.get("TENSORLEASE_CACHE", Path.home() / ".cache/tensorlease"))
TRITON_ENVIRONMENT = CACHE / "triton"
SHM = Path("/dev/shm")


def daemon_binary() -> Path:
    return Path(os.environ.get("TENSORLEASE_BIN", BUILD / "bin/tensorlease")).absolute()
