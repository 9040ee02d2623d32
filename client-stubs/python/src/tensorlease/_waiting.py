"""Deadlines, and the switch that lets asyncio run the blocking code for as long as it is quick."""

from __future__ import annotations

import contextlib
import contextvars
import math
import numbers
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from typing import Generic, TypeVar

from tensorlease._errors import Error, Reason, failure, invalid

T = TypeVar("T")

Deadline = float | None
"""An instant on the monotonic clock, or None for never."""

_A_YEAR = 365 * 24 * 3600.0

may_block = contextvars.ContextVar("tensorlease_may_block", default=True)
given_up: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "tensorlease_given_up", default=None
)
"""Where a thread works for a task: set when that task is cancelled."""


class WouldBlockError(Exception):
    """Raised in place of waiting, where `may_block` is false. Nothing has been sent."""


def about_to_block() -> None:
    if not may_block.get():
        raise WouldBlockError


def about_to_touch_a_lease() -> None:
    """The owner of a task that was cancelled may be using that lease for other things."""
    if (event := given_up.get()) is not None and event.is_set():
        raise failure(Reason.CANCELLED, "the task was cancelled")


def seconds(value: float, name: str) -> float:
    """Checks a caller's duration. One that is negative has passed already."""
    if not isinstance(value, float | numbers.Real) or math.isnan(value):
        raise invalid(f"{name} must be a number of seconds, not {value!r}")
    return min(max(float(value), 0.0), _A_YEAR)


def deadline_after(timeout: float | None, name: str = "timeout") -> Deadline:
    return None if timeout is None else time.monotonic() + seconds(timeout, name)


def seconds_left(deadline: Deadline) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)


def micros_left(deadline: Deadline) -> int:
    """The `timeout_us` of a request, in which 0 means none."""
    return 0 if deadline is None else max(int((deadline - time.monotonic()) * 1e6), 1)


def timed_out(awaited: str) -> Error:
    return failure(Reason.TIMEOUT, f"timed out waiting for {awaited}")


def resolve(future: Future[T], outcome: T | BaseException) -> bool:
    """Completes a future, unless it is cancelled or complete. Says whether it did."""
    try:
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
    except InvalidStateError:
        return False
    return True


class Inbox(Generic[T]):
    """A first-come, first-served queue that threads and event loops can both wait on."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._items: deque[T] = deque()
        self._takers: deque[Future[T]] = deque()

    def put(self, item: T, *, first: bool = False) -> None:
        while True:
            with self._lock:
                if not self._takers:
                    self._items.insert(0 if first else len(self._items), item)
                    return
                taker = self._takers.popleft()
            with contextlib.suppress(InvalidStateError):  # It has been withdrawn.
                taker.set_result(item)
                return

    def take(self) -> Future[T]:
        """Promises the next item. Whoever stops waiting for it must call `withdraw`."""
        taker: Future[T] = Future()
        with self._lock:
            if self._items:
                taker.set_result(self._items.popleft())
            else:
                self._takers.append(taker)
        return taker

    def withdraw(self, taker: Future[T]) -> None:
        if taker.cancel():
            with self._lock, contextlib.suppress(ValueError):
                self._takers.remove(taker)
        else:
            self.put(taker.result(), first=True)
