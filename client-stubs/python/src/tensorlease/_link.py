"""What a client and everything made from it share. When the last of them goes, the session ends."""

from __future__ import annotations

import os
import threading
import time
import weakref

from tensorlease._catalog import Catalog
from tensorlease._errors import UnavailableError, from_wire
from tensorlease._keeper import CLOSED, Keeper, Settings
from tensorlease._lane import REDIAL_SECONDS
from tensorlease._session import Session
from tensorlease._waiting import (
    Deadline,
    about_to_block,
    deadline_after,
    deadline_for_wait,
    earliest,
    seconds_left,
    timed_out,
)


class Link:
    def __init__(self, settings: Settings, wait_until: Deadline) -> None:
        self.settings = settings
        self.catalog = Catalog()
        self._closed = False
        self._locks: dict[int, threading.RLock] = {}
        self._keeper = self._open(wait_until, deadline_for_wait(wait_until))

    def session(self, deadline: Deadline = None) -> Session:
        """This process's latest session. A forked child opens its own when it first needs one."""
        if self._keeper.lane.pid != os.getpid():
            self._open_in_child(deadline)
        if (end := self._keeper.lane.end) is not None:
            raise from_wire(end)
        return self._keeper.session

    def close(self) -> None:
        self._closed = True
        self._keeper.close()

    def _open_in_child(self, deadline: Deadline) -> None:
        about_to_block()
        wait_until = earliest(deadline, deadline_after(self.settings.reconnect_wait))
        # Made only now, since gevent may have patched `threading` after the fork.
        lock, left = self._locks.setdefault(os.getpid(), threading.RLock()), seconds_left(deadline)
        try:
            if not lock.acquire(timeout=-1 if left is None else left):
                raise timed_out("another thread to connect")
            if self._closed:
                raise from_wire(CLOSED)
            if self._keeper.lane.pid != os.getpid():
                self.catalog = Catalog()
                self._keeper = self._open(wait_until, deadline)
        finally:
            try:  # noqa: SIM105 (As in `locked`.)
                lock.release()
            except RuntimeError:
                pass

    def _open(self, wait_until: Deadline, deadline: Deadline) -> Keeper:
        while True:
            try:
                keeper = Keeper(self.settings, deadline)
                break
            except UnavailableError:
                if seconds_left(deadline) == 0:
                    raise timed_out(f"the daemon at {self.settings.path}") from None
                if not seconds_left(wait_until):
                    raise
                time.sleep(REDIAL_SECONDS)
        weakref.finalize(self, keeper.hang_up).atexit = False
        return keeper
