"""A future that is safe against KeyboardInterrupt.

The standard one waits on a `threading.Condition`, which an interrupt can leave locked. The
client's thread would then block for ever on completing it. This one keeps the standard one's
fields, which `concurrent.futures.wait` and asyncio read.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import Any, TypeVar

from tensorlease._locking import locked

T = TypeVar("T")

_log = logging.getLogger("tensorlease")


class Future(concurrent.futures.Future[T]):
    def __init__(self) -> None:
        lock: Any = threading.RLock()
        self._lock = self._condition = lock
        self._state = PENDING
        self._result: Any = None
        self._exception: BaseException | None = None
        self._waiters = []
        self._sleepers: list[threading.Lock] = []
        self._callbacks: list[Callable[[Any], object]] = []

    def resolve(self, outcome: T | BaseException) -> bool:
        """Completes the future, unless it is cancelled or complete. Says whether it did."""
        if isinstance(outcome, BaseException):
            return self._complete(FINISHED, None, outcome)
        return self._complete(FINISHED, outcome, None)

    def offer(self, result: T) -> bool:
        """As `resolve`, but an exception is a result like any other."""
        return self._complete(FINISHED, result, None)

    def wait(self, timeout: float | None) -> bool:
        """Says whether the future is done by then."""
        if self._state is PENDING:
            sleeper = threading.Lock()
            sleeper.acquire()
            self._sleepers.append(sleeper)
            if self._state is PENDING:
                sleeper.acquire(timeout=-1 if timeout is None else max(timeout, 0))
            with contextlib.suppress(ValueError):
                self._sleepers.remove(sleeper)
        return self._state is not PENDING

    def set_result(self, result: T) -> None:
        if not self.offer(result):
            raise concurrent.futures.InvalidStateError

    def set_exception(self, exception: BaseException | None) -> None:
        if not self._complete(FINISHED, None, exception):
            raise concurrent.futures.InvalidStateError

    def cancel(self) -> bool:
        if self._state is PENDING:
            self._complete(CANCELLED_AND_NOTIFIED, None, None)
        return self.cancelled()

    def cancelled(self) -> bool:
        return self._state is CANCELLED_AND_NOTIFIED

    def running(self) -> bool:
        return False

    def done(self) -> bool:
        return self._state is not PENDING

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.wait(timeout):
            raise concurrent.futures.TimeoutError
        if self._state is CANCELLED_AND_NOTIFIED:
            raise concurrent.futures.CancelledError
        return self._exception

    def result(self, timeout: float | None = None) -> T:
        try:
            if (error := self.exception(timeout)) is not None:
                raise error
            result: T = self._result
            return result
        finally:
            error = self = None  # type: ignore[assignment]  # Or the traceback makes a cycle.

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        if not self._add_callback(fn):
            self._call(fn)

    @locked
    def _add_callback(self, callback: Callable[[Any], object]) -> bool:
        if is_pending := self._state is PENDING:
            self._callbacks.append(callback)
        return is_pending

    def _complete(self, state: str, result: object, error: BaseException | None) -> bool:
        try:
            return self._set(state, result, error) and self._announce()
        except BaseException:
            if self._state is not PENDING:
                self._announce()
            raise

    @locked
    def _set(self, state: str, result: object, error: BaseException | None) -> bool:
        if self._state is not PENDING:
            return False
        self._result, self._exception = result, error
        self._state = state
        for waiter in self._waiters:
            if state is not FINISHED:
                waiter.add_cancelled(self)
            elif error is not None:
                waiter.add_exception(self)
            else:
                waiter.add_result(self)
        return True

    def _announce(self) -> bool:
        """It is safe to run this again after an interrupt."""
        for sleeper in self._sleepers.copy():
            with contextlib.suppress(RuntimeError):
                sleeper.release()
        while self._callbacks:
            self._call(self._callbacks.pop(0))
        return True

    def _call(self, callback: Callable[[Any], object]) -> None:
        try:
            callback(self)
        except Exception:
            _log.exception("a future's callback failed")
