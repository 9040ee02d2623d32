"""Waiting for a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Seconds. Only a failure waits this long, so it allows for a heavily loaded machine.
DEADLINE = 60.0


def wait_until(condition: Callable[[], T], what: str = "", timeout: float = DEADLINE) -> T:
    """Polls `condition` until it returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s in vain for {what or condition}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return result
