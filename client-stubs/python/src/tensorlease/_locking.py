"""Locking that a KeyboardInterrupt cannot leave half done.

Python raises one on entering a function or after a call. So `with` can leave a lock held if its
`__enter__` is Python code, as that of `threading.Condition` is. From 3.14 this can happen to any
lock.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def locked(method: F) -> F:
    """Runs a method under its object's `_lock`, which must be an RLock."""

    @functools.wraps(method)
    def under_lock(self: Any, *arguments: Any) -> Any:
        lock = self._lock
        try:
            lock.acquire()
            return method(self, *arguments)
        finally:
            try:  # noqa: SIM105 (`suppress` is Python code, where an interrupt could land.)
                lock.release()
            except RuntimeError:  # The interrupt came while it was still waiting for the lock.
                pass

    return cast(F, under_lock)
