"""State that a client shares with its models and leases. The session ends when it is dropped."""

from __future__ import annotations

import os
import threading
import time
import weakref

from tensorlease._connection import RETRY_PAUSE_SECONDS
from tensorlease._deadline import NEVER, Deadline, deadline_after
from tensorlease._errors import UnavailableError, from_wire
from tensorlease._model_info import ModelMemo, ModelName
from tensorlease._session import Session
from tensorlease._session_keeper import CLOSED, SessionKeeper, Settings


class ClientState:
    def __init__(self, settings: Settings, wait_until: Deadline) -> None:
        self.settings = settings
        self.models: dict[ModelName, ModelMemo] = {}
        self._closed = False
        self._locks: dict[int, threading.RLock] = {}
        self._keeper = self._open(wait_until, wait_until.with_time_to_answer())

    def session(self, deadline: Deadline = NEVER) -> Session:
        """This process's latest session. A forked child opens its own when it first needs one."""
        if self._keeper.connection.pid != os.getpid():
            self._open_in_child(deadline)
        if (end := self._keeper.connection.end) is not None:
            raise from_wire(end)
        return self._keeper.session

    def is_inherited(self) -> bool:
        """Whether `session` would have to open a new session for this process."""
        return self._keeper.connection.pid != os.getpid()

    def is_in_session(self) -> bool:
        connection = self._keeper.connection
        return connection.away_since is None and connection.pid == os.getpid()

    def forget_descriptions(self) -> None:
        """Clears the cached descriptions. Plans are keyed by revision, so they need no clearing."""
        for memo in self.models.copy().values():
            memo.info = None

    def close(self) -> None:
        self._closed = True
        session = self._keeper.session
        if session.cache.gpu_ids() and not session.connection.is_own_thread():
            session.cache.finish_gpu_work()
        self._keeper.close()

    def _open_in_child(self, deadline: Deadline) -> None:
        wait_until = min(deadline, deadline_after(self.settings.reconnect_wait))
        # Made only now, since gevent may have patched `threading` after the fork.
        lock, left = self._locks.setdefault(os.getpid(), threading.RLock()), deadline.seconds_left()
        try:
            if not lock.acquire(timeout=-1 if left is None else left):
                raise deadline.missed("another thread to connect")
            if self._closed:
                raise from_wire(CLOSED)
            if self.is_inherited():
                self._keeper = self._open(wait_until, deadline)
        finally:
            try:  # noqa: SIM105 (As in `locked`.)
                lock.release()
            except RuntimeError:
                pass

    def _open(self, wait_until: Deadline, deadline: Deadline) -> SessionKeeper:
        while True:
            try:
                keeper = SessionKeeper(self.settings, deadline)
                break
            except UnavailableError:
                if deadline.seconds_left() == 0:
                    raise deadline.missed(f"the daemon at {self.settings.path}") from None
                if not wait_until.seconds_left():
                    raise
                time.sleep(RETRY_PAUSE_SECONDS)
        weakref.finalize(self, keeper.hang_up).atexit = False
        return keeper
