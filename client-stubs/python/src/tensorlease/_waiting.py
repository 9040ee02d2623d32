"""Deadlines, and the switch that lets asyncio run the blocking code for as long as it is quick."""

from __future__ import annotations

import contextlib
import contextvars
import math
import numbers
import threading
import time
from collections import deque
from typing import Generic, TypeVar

from tensorlease._errors import Error, Reason, failure, invalid
from tensorlease._future import Future
from tensorlease._locking import locked

T = TypeVar("T")

Deadline = float | None
"""An instant on the monotonic clock, or None for never."""

_A_YEAR = 365 * 24 * 3600.0
_SECONDS_TO_ANSWER = 2.0

may_block = contextvars.ContextVar("tensorlease_may_block", default=True)
may_wait_for_lease = contextvars.ContextVar("tensorlease_may_wait_for_lease", default=True)
"""False on an event loop, in the methods of a lease that cannot be awaited."""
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


def deadline_for_wait(wait_until: Deadline) -> Deadline:
    """When to stop expecting the answer of a daemon that was asked to wait until then."""
    return None if wait_until is None else wait_until + _SECONDS_TO_ANSWER


def earliest(*deadlines: Deadline) -> Deadline:
    return min((each for each in deadlines if each is not None), default=None)


def seconds_left(deadline: Deadline) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)


def micros_left(deadline: Deadline) -> int:
    """The `timeout_us` of a request, in which 0 means none."""
    return 0 if deadline is None else max(int((deadline - time.monotonic()) * 1e6), 1)


def timed_out(awaited: str) -> Error:
    return failure(Reason.TIMEOUT, f"timed out waiting for {awaited}")


class Inbox(Generic[T]):
    """A first-come, first-served queue that threads and event loops can both wait on."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._items: deque[T] = deque()
        self._takers: deque[Future[T]] = deque()

    def put(self, item: T, *, first: bool = False) -> None:
        while (taker := self._store_or_find_taker(item, first)) is not None:
            if taker.offer(item):  # Unless it has been withdrawn.
                return

    @locked
    def take(self, taker: Future[T]) -> None:
        """Promises the next item. Whoever stops waiting for it must call `withdraw`."""
        if self._items:
            taker.offer(self._items.popleft())
        else:
            self._takers.append(taker)

    def withdraw(self, taker: Future[T]) -> None:
        if taker.cancel():
            self._forget(taker)
        else:
            self.put(taker.result(), first=True)

    @locked
    def _store_or_find_taker(self, item: T, first: bool) -> Future[T] | None:
        if self._takers:
            return self._takers.popleft()
        self._items.insert(0 if first else len(self._items), item)
        return None

    @locked
    def _forget(self, taker: Future[T]) -> None:
        with contextlib.suppress(ValueError):
            self._takers.remove(taker)
