"""Gives programs that use tritonclient the speed of shared memory, with no change to their code.

Run `python -m tensorlease.accel app.py`, or call `install` before the program makes its clients.
"""

from __future__ import annotations

import os

from tensorlease.accel._startup import _tensorlease_hook

__all__ = ["install"]


def install(*, report: bool = False) -> None:
    """Accelerates tritonclient in this process, and in the Python processes that it starts.

    Args:
        report: Prints at exit what was accelerated, and what was not and why.
    """
    os.environ.update(_tensorlease_hook.environment(report=report))
    _tensorlease_hook.start()
