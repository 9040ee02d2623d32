"""Decides whether tritonclient is one that the accelerator knows, and patches its modules."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import re
from types import ModuleType

from tensorlease.accel import _report

OLDEST, NEWEST = (2, 41), (2, 76)
"""The patches rely on private names, so they are made only in the releases between these."""

_PATCHES = {
    "tritonclient.http": ("_http", "patch_blocking"),
    "tritonclient.http.aio": ("_http", "patch_aio"),
    "tritonclient.grpc": ("_grpc", "patch_blocking"),
    "tritonclient.grpc.aio": ("_grpc", "patch_aio"),
}
_patched: set[str] = set()


def patch(module: ModuleType) -> None:
    if module.__name__ in _patched:
        return
    _patched.add(module.__name__)
    version = _version_of(module)
    if OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        file, function = _PATCHES[module.__name__]
        getattr(importlib.import_module(f"{__package__}.{file}"), function)(module)
    else:
        known = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        _report.say_once(f"tritonclient {version} runs untouched: only {known} are known")


def _version_of(module: ModuleType) -> str:
    """That of the copy which was imported, since there may be several."""
    folder = str(module.__file__).rpartition(f"{os.sep}tritonclient{os.sep}")[0]
    found = importlib.metadata.distributions(name="tritonclient", path=[folder])
    return next((package.version for package in found), "of unknown version")
