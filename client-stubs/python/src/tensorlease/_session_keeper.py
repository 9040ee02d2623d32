"""Keeps a session open across restarts of the daemon.

Each new daemon is asked to resume the session. If it does not know it, another is opened. All of
this runs on the connection's thread.
"""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from typing import NamedTuple

from tensorlease._connection import Connection
from tensorlease._deadline import Deadline, deadline_after
from tensorlease._errors import TimedOutError, from_wire
from tensorlease._future import Future
from tensorlease._lease_cache import CacheLimits
from tensorlease._session import Session
from tensorlease._worker import TICK_SECONDS
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

_OPEN_WAIT_SECONDS = 30.0
_CLOSE_WAIT_SECONDS = 2.0
CLOSED = pb.Error(reason=pb.REASON_SESSION_UNKNOWN, message="the client is closed")
_FORGOTTEN = pb.Error(
    reason=pb.REASON_LEASE_LOST,
    message="the daemon was stopped and started, and leases and sequences from before are lost. "
    "The client has a new session: make them anew.",
    outcome=pb.OUTCOME_NOT_RUN,
    settled=True,
)

_keepers: weakref.WeakSet[SessionKeeper] = weakref.WeakSet()


class Settings(NamedTuple):
    path: str
    name: str
    cache: CacheLimits
    reconnect_wait: float


class SessionKeeper:
    session: Session
    """The current session."""

    def __init__(self, settings: Settings, deadline: Deadline) -> None:
        self.connection = Connection(settings.path, settings.reconnect_wait)
        self._settings = settings
        self._sessions: dict[str, Session] = {}
        """By token: the latest, and earlier ones for as long as they have GPU memory open."""
        self._token = ""
        """The token of the session to resume."""
        self._opened: Future[None] = Future()
        self._finished: Future[None] = Future()
        _keepers.add(self)
        try:
            self.connection.serve(self)
            deadline = min(deadline, deadline_after(_OPEN_WAIT_SECONDS))
            self.connection.wait(self._opened, deadline, f"the daemon at {settings.path}")
        except BaseException:
            self.hang_up()
            raise

    def hang_up(self) -> None:
        self.connection.close(CLOSED)

    def close(self) -> None:
        self.hang_up()
        if self.connection.pid == os.getpid() and not self.connection.is_own_thread():
            # The wait is limited, since a signal handler may call this while holding a lock that
            # the thread needs.
            with contextlib.suppress(TimedOutError):
                self.connection.wait(self._finished, deadline_after(_CLOSE_WAIT_SECONDS), "closing")

    def connected(self) -> None:
        keep = self.session.holdings() if self._token else None
        request = pb.OpenSessionRequest(name=self._settings.name, resume=self._token, keep=keep)
        self.connection.open_session(request, self._on_event)

    def disconnected(self) -> None:
        self.session.interrupt()

    def tick(self) -> None:
        for session in list(self._sessions.values()):
            if session.end is None:
                session.pending.tick()
                session.cache.tidy()
            else:
                session.cache.trim()
                session.cache.finish_releasing()
                if not session.cache.gpu_ids():
                    del self._sessions[session.token]

    def unclaimed(self, method: str, request: bytes, answer: Frame) -> None:
        if method != "Lease" or not answer.HasField("reply"):
            return
        if session := self._sessions.get(pb.LeaseRequest.FromString(request).session):
            for lease in pb.LeaseResponse.FromString(answer.reply).leases:
                session.cache.release(lease.id, on_gpu=lease.memory == pb.MEMORY_KIND_CUDA)

    def ended(self, why: pb.Error) -> None:
        try:
            if self._sessions:
                self.session.finish(why, is_lost=why.reason == pb.REASON_REVOKED)
        finally:
            self._finished.resolve(None)
        # The daemon keeps GPU memory until we release it, which must wait for its last view.
        while self.connection.pid == os.getpid():
            self.tick()
            if not self._sessions:
                return
            time.sleep(TICK_SECONDS)

    def before_fork(self) -> None:
        for session in self._sessions.copy().values():
            session.cache.before_fork()

    def disown(self) -> None:
        self.connection.disown()
        for session in self._sessions.values():
            session.cache.disown()

    def _on_event(self, frame: Frame) -> None:
        if not frame.HasField("reply"):
            self._on_stream_end(
                frame.error if frame.HasField("error") else self.connection.unavailable()
            )
            return
        event = pb.OpenSessionResponse.FromString(frame.reply)
        if event.HasField("opened"):
            self._on_opened(event.opened)
        elif event.HasField("trim"):
            self.session.cache.make_room()
        elif event.HasField("leases_lost"):
            self.session.lose(event.leases_lost.lease_ids, event.leases_lost.error)

    def _on_opened(self, opened: pb.SessionOpened) -> None:
        if opened.session == self._token:
            self.session.resume(opened.lease_ids)
        else:
            earlier = [session for session in self._sessions.values() if session.end is None]
            self._token = opened.session
            self.session = Session(self.connection, opened, self._settings.cache)
            self._sessions[self._token] = self.session
            for session in earlier:
                session.finish(_FORGOTTEN, is_lost=True)
        self.connection.admit()
        self._opened.resolve(None)

    def _on_stream_end(self, error: pb.Error) -> None:
        if not self._opened.done() or error.reason == pb.REASON_REVOKED:
            self.connection.close(error)
            self._opened.resolve(from_wire(error))
        elif error.reason in (pb.REASON_SHUTTING_DOWN, pb.REASON_DAEMON_UNAVAILABLE):
            self.connection.hold_calls()
        elif error.reason == pb.REASON_SESSION_UNKNOWN and self._token:
            self._token = ""
            self.connection.hold_calls()
            self.connected()
        else:
            self.connection.redial(error)


def _before_fork() -> None:
    for keeper in list(_keepers):
        keeper.before_fork()


def _after_fork_in_child() -> None:
    for keeper in list(_keepers):
        keeper.disown()
    _keepers.clear()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
