"""What a client and everything made from it share. When the last of them goes, the session ends."""

from __future__ import annotations

import os
import threading
import weakref

from tensorlease._catalog import Catalog
from tensorlease._errors import Reason, failure
from tensorlease._pool import PoolLimits
from tensorlease._session import Session
from tensorlease._waiting import about_to_block


class Link:
    def __init__(self, path: str, name: str, limits: PoolLimits) -> None:
        self.path = path
        self.name = name
        self.catalog = Catalog()
        self._limits = limits
        self._closed = False
        self._locks: dict[int, threading.Lock] = {}
        self._session = self._open()

    def session(self) -> Session:
        """This process's session. A forked child opens its own when it first needs one."""
        if self._session.is_inherited():
            about_to_block()
            # Made only now, since gevent may have patched `threading` after the fork.
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self._closed:
                    raise failure(Reason.SESSION_UNKNOWN, "the client is closed")
                if self._session.is_inherited():
                    self.catalog = Catalog()
                    self._session = self._open()
        self._session.check("client")
        return self._session

    def close(self) -> None:
        self._closed = True
        self._session.close()

    def _open(self) -> Session:
        session = Session(self.path, self.name, self._limits)
        weakref.finalize(self, session.hang_up).atexit = False
        return session
