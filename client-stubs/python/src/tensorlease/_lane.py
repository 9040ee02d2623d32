"""The transport: every call to the daemon goes through a `Lane`, which outlasts daemons.

A blocking call borrows a `Line`, a connection of its own, so the caller reads its own reply and
no other thread wakes. If the caller is interrupted, that line is hung up and nothing shared is
left half-read.

Everything else (the session's events, futures, streams) shares one socket, which the lane's
thread reads. Sending on it never blocks, so that thread can always go on reading. It also runs
the chores and dials the next daemon, which keeps both going while the application is idle.

A call that no daemon has had is held, until the owner has a session again and admits it. A call
that a daemon may have had is never sent again.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import math
import os
import select
import threading
import time
from collections.abc import Callable
from typing import Protocol

from tensorlease._call import Call, is_for_next_daemon
from tensorlease._connection import Connection, Parcel
from tensorlease._errors import Error, UnavailableError, from_wire
from tensorlease._line import UndeliveredError, encode, hang_up
from tensorlease._waiting import about_to_block, resolve
from tensorlease._worker import Worker, guarded
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

REDIAL_SECONDS = 0.05
_GREETING = "OpenSession"
_ENDLESS_WINDOW = 2**32 - 1


class Owner(Protocol):
    """What the lane's thread does for its owner."""

    def connected(self) -> None:
        """Called for each daemon, to `greet` it and then `admit` the calls that are held."""

    def disconnected(self) -> None:
        """Called when a daemon has gone."""

    def tick(self) -> None:
        """Called every TICK_SECONDS."""

    def unclaimed(self, method: str, request: bytes, answer: Frame) -> None:
        """Called with an answer that came after its caller had gone."""

    def ended(self, why: pb.Error) -> None:
        """Called last, when every call has had its last frame."""


class Lane(Worker):
    def __init__(self, path: str, patience: float) -> None:
        self._connection = Connection(path)
        super().__init__()
        self.path = path
        self.patience = patience
        """How many seconds a caller waits for the next daemon."""
        self.away_since: float | None = time.monotonic()
        """None while a daemon takes calls."""
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._sent: dict[int, Call] = {}
        self._held: dict[int, Call] = {}
        self._obstacle = ""

    def serve(self, owner: Owner) -> None:
        self._owner = owner
        self._start_thread()

    def exchange(self, method: str, request: bytes) -> Frame:
        """Makes a unary call and returns its last frame."""
        about_to_block()
        made_at, is_own_thread = time.monotonic(), self.is_own_thread()
        if self.away_since is None and self.end is None:
            encoded = encode(Frame(call=1, method=method, request=request))
            unclaimed = functools.partial(self._owner.unclaimed, method, request)
            try:
                answer = self._connection.exchange(encoded, unclaimed, urgent=is_own_thread)
                if not (answer.HasField("error") and is_for_next_daemon(answer)):
                    return answer
            except UndeliveredError:
                pass
            except EOFError:
                return self._cut_off()
        if is_own_thread:
            raise from_wire(self.unavailable())
        return self.exchange_in_order(method, request, made_at)

    def exchange_in_order(self, method: str, request: bytes, made_at: float | None = None) -> Frame:
        """As `exchange`, but the call arrives after all that were started before it."""
        about_to_block()
        answer: concurrent.futures.Future[Frame] = concurrent.futures.Future()

        def hand_over(frame: Frame) -> None:
            if not resolve(answer, frame):
                self._owner.unclaimed(method, request, frame)

        call = self.start(method, request, hand_over, made_at=made_at)
        try:
            return self.wait(answer, None, method)
        except BaseException:
            if not answer.cancel():
                hand_over(answer.result())
            self.cancel(call)
            raise

    def start(
        self,
        method: str,
        request: bytes,
        handler: Callable[[Frame], None],
        window: int = 0,
        *,
        made_at: float | None = None,
        is_chore: bool = False,
    ) -> int:
        """Starts a call, a stream if it has a window. The lane's thread hands it its frames.

        No caller waits for a chore, so it is held for as long as it takes.
        """
        number = next(self._numbers)
        frame = Frame(call=number, method=method, request=request, window=window)
        parcel = Parcel(number, encode(frame), [])
        patience = math.inf if is_chore else self.patience
        call = Call(frame, handler, made_at or time.monotonic(), patience)
        with self._lock:
            if self.end is not None:
                raise from_wire(self.end)
            if self.away_since is None or method == _GREETING:
                # No interrupt can come between these two, so the handler is sure to be called.
                self._sent[number] = call
                self._connection.outbox.append(parcel)
            else:
                self._hold(call)
        self._push()
        return number

    def tell(self, method: str, request: bytes) -> None:
        """Starts a chore that gives something back. It does no harm twice, so it is insisted on."""
        again = functools.partial(self.tell, method, request)

        def answered(frame: Frame) -> None:
            if frame.error.reason == pb.REASON_LIMIT_EXCEEDED:  # The connection is full.
                self._at_next_tick.append(again)
            elif frame.error.reason == pb.REASON_DAEMON_UNAVAILABLE and self.end is None:
                again()

        self.start(method, request, answered, is_chore=True)

    def cancel(self, number: int) -> None:
        if self.pid == os.getpid():
            with self._lock:
                if call := self._sent.get(number) or self._held.get(number):
                    call.is_cancelled, call.expires_at = True, 0.0
            self.steer(Frame(call=number, cancel=True))

    def steer(self, frame: Frame) -> None:
        """Sends a cancel or a credit, if the daemon has that call."""
        if self._is_running():
            with self._lock:
                if frame.call in self._sent:
                    self._connection.outbox.append(Parcel(0, encode(frame), []))
            self._push()

    def unavailable(self) -> pb.Error:
        """Why a call cannot be made now."""
        message = f"the tensorlease daemon at {self.path} went away. {self._obstacle}".rstrip()
        gone = pb.Error(reason=pb.REASON_DAEMON_UNAVAILABLE, message=message, retryable=True)
        return self.end or gone

    def greet(self, request: pb.OpenSessionRequest, handler: Callable[[Frame], None]) -> None:
        """Starts the one call that is never held, unless another thread has closed the lane."""
        with contextlib.suppress(Error):
            self.start(_GREETING, request.SerializeToString(), handler, _ENDLESS_WINDOW)

    def admit(self) -> None:
        """Sends the calls that were held, in their order, and from now on all others."""
        self._give_up_expired()
        with self._lock:
            for number in sorted(self._held):
                call = self._sent[number] = self._held.pop(number)
                self._connection.outbox.append(Parcel(number, call.encode_late(), []))
                if call.is_cancelled:
                    self.steer(Frame(call=number, cancel=True))
                else:
                    call.expires_at = math.inf
            self._connection.flush()
            self.away_since, self._obstacle = None, ""

    def hold_calls(self) -> None:
        """This daemon is leaving, though it may yet answer the calls that it has."""
        with self._lock:
            self.away_since = self.away_since or time.monotonic()

    def redial(self, refusal: pb.Error) -> None:
        """This daemon gives no session, so it is asked again later."""
        self._obstacle = f"The next gave no session: {refusal.message}"
        self._connection.is_broken = True

    def close(self, why: pb.Error) -> None:
        """Fails all calls, now and later. It takes no lock, so finalizers may call it."""
        if self._is_running():
            self.end = why
            hang_up(self._connection.socket)
            self._ring()

    def disown(self) -> None:
        """In a forked child: lets go of the parent's sockets, and sends nothing."""
        self._connection.disown()
        self._close_bell()

    def _cut_off(self) -> Frame:
        """The last frame of a call whose connection ended."""
        frame = Frame(error=self.unavailable())
        frame.error.outcome = pb.OUTCOME_UNKNOWN
        return frame

    def _hold(self, call: Call) -> None:
        with self._lock:
            self.hold_calls()
            call.begin_waiting()
            self._held[call.frame.call] = call

    def _push(self) -> None:
        with self._lock:
            self._connection.flush()
        if self._connection.outbox or self._held:
            self._ring()

    def _work(self) -> None:
        self._serve_one_daemon()
        self._find_next_daemon()

    def _tick(self) -> None:
        self._owner.tick()

    def _serve_one_daemon(self) -> None:
        connection = self._connection
        guarded(self._owner.connected)
        while self._is_running() and not connection.is_broken:
            next_expiry = self._give_up_expired()
            events = select.POLLIN | (select.POLLOUT if connection.outbox else 0)
            if self._sleep(next_expiry, connection.socket, events):
                for frame in connection.read():
                    self._dispatch(frame)
                with self._lock:
                    connection.flush()
            self._run_errands()
        if self._is_running():
            self._drop_connection()
        if self._is_running():  # Unless that was the end of the first opening.
            guarded(self._owner.disconnected)

    def _find_next_daemon(self) -> None:
        next_dial = time.monotonic() + REDIAL_SECONDS
        while self._is_running():
            if time.monotonic() >= next_dial:
                with contextlib.suppress(UnavailableError):
                    self._connection = Connection(self.path)
                    return
                next_dial = time.monotonic() + REDIAL_SECONDS
            self._sleep(min(next_dial, self._give_up_expired()))
            self._run_errands()

    def _dispatch(self, frame: Frame) -> None:
        if (call := self._sent.get(frame.call)) is None:
            return
        if frame.HasField("error") and is_for_next_daemon(frame) and call.frame.method != _GREETING:
            with self._lock:
                self._hold(self._sent.pop(frame.call))
            return
        if not (call.frame.window and frame.HasField("reply")):
            del self._sent[frame.call]
        guarded(call.handler, frame)

    def _give_up_expired(self) -> float:
        """Fails the held calls that may wait no longer. Returns when the next one expires."""
        if not self._held:
            return math.inf
        now = time.monotonic() if self.end is None else math.inf
        with self._lock:
            expired = [number for number, call in self._held.items() if call.expires_at <= now]
            calls = list(map(self._held.pop, sorted(expired)))
            following = min((call.expires_at for call in self._held.values()), default=math.inf)
        for call in calls:
            guarded(call.handler, call.given_up(self.unavailable()))
        return following

    def _drop_connection(self) -> None:
        with self._lock:
            self.hold_calls()
            self._connection.close()
            undelivered = self._connection.undelivered()
            self._connection.outbox.clear()
            calls, self._sent = self._sent, {}
            for number in undelivered & calls.keys():
                if calls[number].frame.method != _GREETING:
                    self._hold(calls.pop(number))
        for call in calls.values():
            guarded(call.handler, self._cut_off())

    def _wind_up(self) -> None:
        why = self.unavailable()
        self.close(why)
        hang_up(self._connection.socket)
        self._connection.hang_up_lines()
        self._drop_connection()
        self._give_up_expired()
        self._close_bell()
        self._owner.ended(why)
