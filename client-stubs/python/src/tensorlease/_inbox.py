"""A queue that threads and event loops can both wait on."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from typing import Generic, TypeVar

from tensorlease._future import Future
from tensorlease._locking import locked

T = TypeVar("T")


class Inbox(Generic[T]):
    """Takers are served in the order in which they came."""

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
        """Returns a future for the next item. A caller who stops waiting must call `withdraw`."""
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
