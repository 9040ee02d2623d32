"""Has tritonclient's modules patched as they are imported. Other programs import nothing more."""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

MODULES = (
    "tritonclient.http",
    "tritonclient.http.aio",
    "tritonclient.grpc",
    "tritonclient.grpc.aio",
)
REPORT = "TENSORLEASE_ACCEL_REPORT"
"""If set, each process reports. Its value is the id of the first."""

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def environment(*, report: bool) -> dict[str, str]:
    """What makes a new Python process run `start`."""
    path = os.environ.get("PYTHONPATH", "")
    if path.split(os.pathsep)[0] != _FOLDER:
        path = f"{_FOLDER}{os.pathsep}{path}" if path else _FOLDER
    return {"PYTHONPATH": path} | ({REPORT: str(os.getpid())} if report else {})


def start() -> None:
    if not any(hasattr(finder, "finds_tritonclient") for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        atexit.register(_report_if_unused)
    for name in MODULES:
        if name in sys.modules:
            _patch(sys.modules[name])


def _report_if_unused() -> None:
    if os.environ.get(REPORT) == str(os.getpid()) and sys.modules.keys().isdisjoint(MODULES):
        print("tensorlease.accel: this process did not import tritonclient", file=sys.stderr)


def _patch(module: ModuleType) -> None:
    if module.__name__ not in MODULES:
        return
    try:
        from tensorlease.accel._patching import patch

        patch(module)
    except Exception as error:  # This may be another Python than the one that has tensorlease.
        print(f"tensorlease.accel: {module.__name__} runs untouched: {error}", file=sys.stderr)


class _Finder:
    finds_tritonclient = True

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MODULES or name in self._finding or target is not None:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
