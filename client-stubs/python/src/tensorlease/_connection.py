"""The transport. Every call goes through a `Connection`, which survives restarts of the daemon.

A blocking call borrows a `CallSocket`, so the caller reads its own reply and no other thread wakes.
That saves over a tenth of a small round trip. If the caller is interrupted, that socket is hung up
and nothing shared is left half-read.

Everything else (the session's events, futures, streams) shares one socket, which the connection's
thread reads. Sending on it never blocks, so that thread can always go on reading. It also makes
background calls and dials the next daemon, which keeps both going while the application is idle.

A call that has not been sent is queued until there is a session and the `CallLimit` allows it. A
call that a daemon may have received is never sent again. Deadlines are also enforced here, since
the daemon may be frozen.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import select
import threading
import time
from collections.abc import Callable
from typing import Protocol

from tensorlease._call import GRACE_SECONDS, Call, is_for_next_daemon, unanswered
from tensorlease._call_limit import CallLimit
from tensorlease._call_socket import UnansweredError, UndeliveredError, encode, hang_up
from tensorlease._deadline import NEVER, Deadline
from tensorlease._errors import Error, UnavailableError, from_wire
from tensorlease._future import Future
from tensorlease._locking import locked
from tensorlease._sockets import DaemonSockets, OutgoingFrame
from tensorlease._worker import Worker, guarded
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

RETRY_PAUSE_SECONDS = 0.05
_OPEN_SESSION = "OpenSession"
_ENDLESS_WINDOW = 2**32 - 1
_BUSY = "the daemon was still busy with this client's earlier calls"


class Owner(Protocol):
    """What the connection's thread does for its owner."""

    def connected(self) -> None:
        """Called for each new daemon. It should `open_session`, and then `admit` queued calls."""

    def disconnected(self) -> None:
        """Called when a daemon has gone."""

    def tick(self) -> None:
        """Called every TICK_SECONDS."""

    def unclaimed(self, method: str, request: bytes, answer: Frame) -> None:
        """Called with a response that arrived after its caller stopped waiting."""

    def ended(self, why: pb.Error) -> None:
        """Called last, when every call has had its last frame."""


class Connection(Worker):
    def __init__(self, path: str, reconnect_wait: float) -> None:
        self._sockets = DaemonSockets(path)
        super().__init__()
        self.path = path
        self.reconnect_wait = reconnect_wait
        """How many seconds a caller waits for the next daemon."""
        self.away_since: float | None = time.monotonic()
        """None while a daemon is accepting calls."""
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._sent: dict[int, Call] = {}
        self._held = CallLimit()
        self._next_expiry = math.inf
        """No call expires before this."""
        self._obstacle = ""

    def serve(self, owner: Owner) -> None:
        self._owner = owner
        self._start_thread()

    def exchange(self, method: str, request: bytes, deadline: Deadline, model: str = "") -> Frame:
        """Makes a unary call and returns its last frame."""
        made_at, is_own_thread = time.monotonic(), self.is_own_thread()
        if self.away_since is None and self.end is None:
            encoded = encode(Frame(call=1, method=method, request=request))
            unclaimed = functools.partial(self._owner.unclaimed, method, request)
            until = deadline.at + GRACE_SECONDS
            try:
                answer = self._sockets.exchange(encoded, until, unclaimed, is_own_thread)
                if not answer.HasField("error"):
                    return answer
                if not is_for_next_daemon(answer):
                    deadline.quote_in(answer.error)
                    return answer
            except UndeliveredError:
                pass
            except UnansweredError:
                return unanswered(self.path, method, deadline)
            except EOFError:
                return self._cut_off()
        if is_own_thread:
            raise from_wire(self.unavailable())
        return self.exchange_in_order(method, request, deadline, model, made_at)

    def exchange_in_order(
        self,
        method: str,
        request: bytes,
        deadline: Deadline,
        model: str = "",
        made_at: float | None = None,
    ) -> Frame:
        """As `exchange`, but the call arrives after all earlier background calls."""
        answer: Future[Frame] = Future()

        def hand_over(frame: Frame) -> None:
            if not answer.resolve(frame):
                self._owner.unclaimed(method, request, frame)

        call = 0
        try:
            call = self.start(
                method, request, hand_over, deadline=deadline, model=model, made_at=made_at
            )
            self.prioritize(call)  # Each has a thread, so these are few.
            return self.wait(answer, NEVER, method)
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
        deadline: Deadline = NEVER,
        model: str = "",
        made_at: float | None = None,
        is_background: bool = False,
    ) -> int:
        """Starts a call, a stream if it has a window. Our thread hands it its frames."""
        number = next(self._numbers)
        frame = Frame(call=number, method=method, request=request, window=window)
        made_at = made_at or time.monotonic()
        call = Call(frame, handler, made_at, deadline, model=model, is_background=is_background)
        if self._send_or_hold(call, OutgoingFrame(number, encode(frame), [])):
            self._wake()
        return number

    def tell(self, method: str, request: bytes) -> None:
        """Releases or ends something in the background. That is idempotent, so it is retried."""
        again = functools.partial(self.tell, method, request)

        def answered(frame: Frame) -> None:
            if frame.error.reason == pb.REASON_LIMIT_EXCEEDED:  # The connection is full.
                self._at_next_tick.append(again)
            elif frame.error.reason == pb.REASON_DAEMON_UNAVAILABLE and self.end is None:
                again()

        self.start(method, request, answered, is_background=True)

    def prioritize(self, number: int) -> None:
        """Moves a queued request ahead of the others, since they may be waiting for it."""
        if self._held:
            self._prioritize(number)
            self._wake()

    def cancel(self, number: int) -> None:
        if self._is_running():
            self._cancel(number)
            self._wake()

    def send_control(self, frame: Frame) -> None:
        """Sends a credit, if the daemon has that call."""
        if self._is_running():
            self._send_control(frame)
            if self._sockets.outbox:
                self._wake()

    def unavailable(self) -> pb.Error:
        """Why a call cannot be made now."""
        message = f"the tensorlease daemon at {self.path} went away. {self._obstacle}".rstrip()
        gone = pb.Error(reason=pb.REASON_DAEMON_UNAVAILABLE, message=message, retryable=True)
        return self.end or gone

    def open_session(
        self, request: pb.OpenSessionRequest, handler: Callable[[Frame], None]
    ) -> None:
        """Starts OpenSession, which is never queued. Does nothing if the connection is closed."""
        with contextlib.suppress(Error):
            self.start(_OPEN_SESSION, request.SerializeToString(), handler, _ENDLESS_WINDOW)

    def admit(self) -> None:
        """Sends the queued calls in order, and stops queueing new ones."""
        self._give_up_expired()
        self._admit()

    @locked
    def hold_calls(self) -> None:
        """Notes that the daemon is shutting down. It may still answer the calls that it has."""
        if self.away_since is None:
            self.away_since, self._next_expiry = time.monotonic(), 0.0

    def redial(self, refusal: pb.Error) -> None:
        """Notes that the daemon refused to open a session. It is asked again later."""
        self._obstacle = f"The new one refused to open a session: {refusal.message}"
        self._sockets.is_broken = True

    def close(self, why: pb.Error) -> None:
        """Fails all calls, now and later. It takes no lock, so finalizers may call it."""
        if self._is_running():
            self.end = why
            hang_up(self._sockets.socket)
            self._wake()

    def disown(self) -> None:
        """In a forked child: lets go of the parent's sockets, and sends nothing."""
        self._sockets.disown()
        self._close_wakeup()

    def _cut_off(self) -> Frame:
        """The last frame of a call whose connection ended."""
        frame = Frame(error=self.unavailable())
        frame.error.outcome = pb.OUTCOME_UNKNOWN
        return frame

    @locked
    def _send_or_hold(self, call: Call, outgoing: OutgoingFrame) -> bool:
        """Returns whether the connection's thread needs to be woken."""
        if self.end is not None:
            raise from_wire(self.end)
        sockets, expiry = self._sockets, self._next_expiry
        is_clear = self.away_since is None and not (sockets.outbox or self._held)
        has_place = is_clear and self._held.has_place(call)
        if not (has_place or call.frame.method == _OPEN_SESSION):
            self._hold(call)
            return True
        self._next_expiry = min(expiry, call.deadline.at + GRACE_SECONDS)
        # No interrupt can come between these three, so the handler is sure to be called.
        self._sent[outgoing.call] = call
        self._held.taken[call.model] += call.places
        sockets.outbox.append(outgoing)
        sockets.flush()
        return bool(sockets.outbox) or self._next_expiry < expiry

    def _hold(self, call: Call) -> None:
        self._next_expiry = min(self._next_expiry, self._expiry_of_held(call))
        self._held.add(call)

    @locked
    def _take_back(self, number: int) -> None:
        self.hold_calls()
        self._hold(self._finish(number))

    @locked
    def _finish(self, number: int) -> Call:
        call = self._sent.pop(number)
        self._held.taken[call.model] -= call.places
        return call

    @locked
    def _send_held(self) -> None:
        """A call stays held until the socket has room, so that it can still expire."""
        sockets = self._sockets
        sockets.flush()
        while self.away_since is None and not sockets.outbox:
            if (call := self._held.take_next()) is None:
                return
            encoded = call.encode_late()
            self._sent[call.frame.call] = call
            self._held.taken[call.model] += call.places
            sockets.outbox.append(OutgoingFrame(call.frame.call, encoded, []))
            if call.is_cancelled:
                self._cancel(call.frame.call)
            sockets.flush()

    @locked
    def _admit(self) -> None:
        self._held.sort()
        self.away_since, self._obstacle = None, ""
        self._send_held()

    @locked
    def _prioritize(self, number: int) -> None:
        self._held.prioritize(number)

    @locked
    def _cancel(self, number: int) -> None:
        if call := self._sent.get(number):
            call.is_cancelled = True
            self._send_control(Frame(call=number, cancel=True))
        elif call := self._held.get(number):
            call.is_cancelled, self._next_expiry = True, 0.0

    @locked
    def _send_control(self, frame: Frame) -> None:
        if frame.call in self._sent:
            self._sockets.outbox.append(OutgoingFrame(0, encode(frame), []))
            self._sockets.flush()

    def _work(self) -> None:
        self._serve_one_daemon()
        self._find_next_daemon()

    def _tick(self) -> None:
        self._owner.tick()

    def _serve_one_daemon(self) -> None:
        sockets = self._sockets
        guarded(self._owner.connected)
        while self._is_running() and not sockets.is_broken:
            self._give_up_expired()
            self._send_held()
            events = select.POLLIN | (select.POLLOUT if sockets.outbox else 0)
            if self._sleep(self._next_expiry, sockets.socket, events):
                for frame in sockets.read():
                    self._dispatch(frame)
            self._run_tasks()
        if self._is_running():
            self._drop_connection()
        if self._is_running():  # Unless that was the end of the first opening.
            guarded(self._owner.disconnected)

    def _find_next_daemon(self) -> None:
        next_dial = time.monotonic() + RETRY_PAUSE_SECONDS
        while self._is_running():
            if time.monotonic() >= next_dial:
                with contextlib.suppress(UnavailableError):
                    self._sockets = DaemonSockets(self.path)
                    return
                next_dial = time.monotonic() + RETRY_PAUSE_SECONDS
            self._give_up_expired()
            self._sleep(min(next_dial, self._next_expiry))
            self._run_tasks()

    def _dispatch(self, frame: Frame) -> None:
        if (call := self._sent.get(frame.call)) is None:
            return
        if frame.HasField("error"):
            if is_for_next_daemon(frame) and call.frame.method != _OPEN_SESSION:
                self._take_back(frame.call)
                return
            call.deadline.quote_in(frame.error)
        if not (call.frame.window and frame.HasField("reply")):
            self._finish(frame.call)
        guarded(call.handler, frame)

    def _give_up_expired(self) -> None:
        if time.monotonic() >= self._next_expiry:
            for handler, last in self._take_expired():
                guarded(handler, last)

    @locked
    def _take_expired(self) -> list[tuple[Callable[[Frame], None], Frame]]:
        now = time.monotonic() if self.end is None else math.inf
        expired, following = [], math.inf
        for call in self._sent.copy().values():
            if (expiry := call.deadline.at + GRACE_SECONDS) > now:
                following = min(following, expiry)
                continue
            frame = call.frame
            expired.append((call.handler, unanswered(self.path, frame.method, call.deadline)))
            # The call counts as open until the daemon answers, since it may grant a lease.
            call.deadline = NEVER
            call.handler = functools.partial(self._owner.unclaimed, frame.method, frame.request)
            self._cancel(frame.call)
        unavailable = self.unavailable()
        obstacle = _BUSY if self.away_since is None else unavailable.message
        for call in self._held:
            if (expiry := self._expiry_of_held(call)) > now:
                following = min(following, expiry)
                continue
            self._held.remove(call)
            expired.append((call.handler, call.given_up(unavailable, obstacle)))
        self._next_expiry = following
        return expired

    def _expiry_of_held(self, call: Call) -> float:
        if call.is_cancelled:
            return 0.0
        if self.away_since is None or call.is_background:
            return call.deadline.at
        return min(call.deadline.at, max(self.away_since, call.made_at) + self.reconnect_wait)

    def _drop_connection(self) -> None:
        for call in self._close_connection():
            guarded(call.handler, self._cut_off())

    @locked
    def _close_connection(self) -> list[Call]:
        """Returns the calls that the daemon may have received."""
        self.hold_calls()
        self._sockets.close()
        undelivered = self._sockets.undelivered()
        self._sockets.outbox.clear()
        self._held.taken.clear()
        calls, self._sent = self._sent, {}
        for number in undelivered & calls.keys():
            if calls[number].frame.method != _OPEN_SESSION:
                self._hold(calls.pop(number))
        return list(calls.values())

    def _wind_up(self) -> None:
        why = self.unavailable()
        self.close(why)
        hang_up(self._sockets.socket)
        self._sockets.hang_up_call_sockets()
        self._drop_connection()
        self._next_expiry = 0.0
        self._give_up_expired()
        self._close_wakeup()
        self._owner.ended(why)
