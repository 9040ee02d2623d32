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
from tensorlease._waiting import Deadline, about_to_block, deadline_after, seconds_left


class Link:
    def __init__(self, settings: Settings, wait_until: Deadline) -> None:
        self.settings = settings
        self.catalog = Catalog()
        self._closed = False
        self._locks: dict[int, threading.Lock] = {}
        self._keeper = self._open(wait_until)

    def session(self) -> Session:
        """This process's latest session. A forked child opens its own when it first needs one."""
        if self._keeper.lane.pid != os.getpid():
            about_to_block()
            wait_until = deadline_after(self.settings.reconnect_wait)
            # Made only now, since gevent may have patched `threading` after the fork.
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self._closed:
                    raise from_wire(CLOSED)
                if self._keeper.lane.pid != os.getpid():
                    self.catalog = Catalog()
                    self._keeper = self._open(wait_until)
        if (end := self._keeper.lane.end) is not None:
            raise from_wire(end)
        return self._keeper.session

    def close(self) -> None:
        self._closed = True
        self._keeper.close()

    def _open(self, wait_until: Deadline) -> Keeper:
        while True:
            try:
                keeper = Keeper(self.settings)
                break
            except UnavailableError:
                if not seconds_left(wait_until):
                    raise
                time.sleep(REDIAL_SECONDS)
        weakref.finalize(self, keeper.hang_up).atexit = False
        return keeper
