"""One process's stay with the daemon."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TypeVar

from google.protobuf.message import Message

from tensorlease._errors import Reason, TimedOutError, failure, from_wire
from tensorlease._lane import TICK_SECONDS, Lane
from tensorlease._pins import SETTLING, Pins
from tensorlease._pool import Pool, PoolLimits
from tensorlease._region import Hold
from tensorlease._waiting import Deadline, deadline_after, resolve
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

M = TypeVar("M", bound=Message)

_OPENING_SECONDS = 30.0
_CLOSING_SECONDS = 2.0
_EVENT_WINDOW = 2**32 - 1
_CLOSED = pb.Error(reason=pb.REASON_SESSION_UNKNOWN, message="the client is closed")

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class Session:
    id: int
    token: str
    pool: Pool
    pins: Pins

    def __init__(self, path: str, name: str, limits: PoolLimits) -> None:
        self.lane = Lane(path)
        self._limits = limits
        self._opened: Future[None] = Future()
        self._finished: Future[None] = Future()
        _sessions.add(self)
        try:
            self.lane.serve(self)
            request = pb.OpenSessionRequest(name=name).SerializeToString()
            self.lane.start("OpenSession", request, self._on_event, _EVENT_WINDOW)
            self.lane.wait(self._opened, deadline_after(_OPENING_SECONDS), f"the daemon at {path}")
        except BaseException:
            self.hang_up()
            raise

    def call(
        self, method: str, request: Message, response: type[M], *, in_order: bool = False
    ) -> M:
        exchange = self.lane.exchange_in_order if in_order else self.lane.exchange
        answer = exchange(method, request.SerializeToString())
        if answer.HasField("error"):
            raise from_wire(answer.error)
        return response.FromString(answer.reply)

    def is_inherited(self) -> bool:
        return self.lane.pid != os.getpid()

    def check(self, what: str) -> None:
        """Raises unless `what`, a thing of this session, can still be used by this process."""
        if self.lane.pid != os.getpid():
            raise failure(
                Reason.SESSION_UNKNOWN,
                f"this {what} belongs to process {self.lane.pid}, from which this one was forked. "
                "Make a new one here.",
            )
        if self.lane.end is not None:
            raise from_wire(self.lane.end)

    def check_holds(self, holds: tuple[Hold, ...] | None) -> tuple[Hold, ...]:
        """Returns a lease's holds, which are None once it is released, if they can be used."""
        self.check("lease")
        if holds is None:
            raise failure(Reason.LEASE_UNKNOWN, "this lease has been released")
        for hold in holds:
            if hold.region.lost is not None:
                raise from_wire(hold.region.lost)
        return holds

    def settle(
        self, holds: Iterable[Hold], deadline: Deadline, *, abandoned_only: bool = False
    ) -> None:
        """Waits until the requests that use these leases can touch them no more."""
        for hold in holds:
            if hold.region.pins:
                settled = self.pins.watch([hold], abandoned_only=abandoned_only)
                try:
                    self.lane.wait(settled, deadline, SETTLING)
                finally:
                    settled.cancel()

    def tidy(self) -> None:
        if not self.is_inherited():
            self.pool.tidy()

    def hang_up(self) -> None:
        self.lane.close(_CLOSED)

    def close(self) -> None:
        self.hang_up()
        if not self.is_inherited() and not self.lane.is_own_thread():
            # Bounded, since a signal handler may be closing over a lock that the thread needs.
            with contextlib.suppress(TimedOutError):
                self.lane.wait(self._finished, deadline_after(_CLOSING_SECONDS), "closing")

    def tick(self) -> None:
        if self._is_open():
            self.pins.tick()
            self.pool.tidy()

    def unclaimed(self, method: str, reply: bytes) -> None:
        if method in ("Lease", "Infer"):
            response = pb.LeaseResponse if method == "Lease" else pb.InferResponse
            for lease in response.FromString(reply).leases:
                self.pool.release(lease.id, on_gpu=lease.memory == pb.MEMORY_KIND_CUDA)

    def ended(self) -> None:
        try:
            if not self._is_open():
                return
            self.pins.close()
            self.pool.tidy(keep_bytes=0)
            self.pool.disown()
        finally:
            resolve(self._finished, None)
        # The daemon keeps GPU memory until we release it, which must wait for its last view.
        while self.pool.holds_gpu_memory():
            time.sleep(TICK_SECONDS)
            if self.is_inherited():
                return
            self.pool.tidy(keep_bytes=0)

    def before_fork(self) -> None:
        if self._is_open():
            self.pool.before_fork()

    def disown(self) -> None:
        self.lane.disown()
        if self._is_open():
            self.pool.disown()

    def _is_open(self) -> bool:
        return hasattr(self, "pool")

    def _on_event(self, frame: Frame) -> None:
        if not frame.HasField("reply"):
            self._on_stream_end(frame)
            return
        event = pb.OpenSessionResponse.FromString(frame.reply)
        if event.HasField("opened"):
            self.id, self.token = event.opened.session_id, event.opened.session
            self.pins = Pins(self.lane, self.token)
            self.pool = Pool(self.lane, self.token, self._limits)
            resolve(self._opened, None)
        elif event.HasField("trim"):
            self.pool.tidy(keep_bytes=0)
        elif event.HasField("leases_lost"):
            self.pool.mark_lost(event.leases_lost)

    def _on_stream_end(self, frame: Frame) -> None:
        if frame.HasField("error") and frame.error.reason != pb.REASON_SHUTTING_DOWN:
            self.lane.close(frame.error)
        self.lane.lose_daemon()
        resolve(self._opened, from_wire(self.lane.end or frame.error))


def _before_fork() -> None:
    for session in list(_sessions):
        session.before_fork()


def _after_fork_in_child() -> None:
    for session in list(_sessions):
        session.disown()
    _sessions.clear()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
