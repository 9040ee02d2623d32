"""The transport: every call to the daemon goes through a `Lane`.

A blocking call borrows a `Line`, a connection of its own, so the caller reads its own reply and
no other thread wakes. If the caller is interrupted, that line is hung up and nothing shared is
left half-read.

Everything else (the session's events, futures, streams) shares one connection, which the lane's
thread reads. Sending on it never blocks, so that thread can always go on reading. It also runs
the chores, which keeps them going while the application is idle.

`socket`, `select` and `threading` are used by attribute, so that gevent may patch them late.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import logging
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeVar

from tensorlease._errors import from_wire, invalid
from tensorlease._line import Line, dial, encode, hang_up, pop_frame
from tensorlease._waiting import Deadline, Inbox, about_to_block, resolve, seconds_left, timed_out
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

T = TypeVar("T")

TICK_SECONDS = 0.5
_MAX_LINES = 16

_log = logging.getLogger("tensorlease")


class Chores(Protocol):
    """What the lane's thread does for its owner."""

    def tick(self) -> None:
        """Called every TICK_SECONDS."""

    def unclaimed(self, method: str, reply: bytes) -> None:
        """Called with a reply that came after its caller had gone."""

    def ended(self) -> None:
        """Called last, when every call has had its last frame."""


class Lane:
    def __init__(self, path: str) -> None:
        self.path = path
        self.pid = os.getpid()
        self.end: pb.Error | None = None
        """Why no more calls can be made, once that is so."""

        self._socket = dial(path)
        self._socket.setblocking(False)
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._handlers: dict[int, Callable[[Frame], None]] = {}
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._is_flushing = False
        self._errands: deque[Callable[[], object]] = deque()
        self._lines: set[Line] = set()
        self._idle_lines: list[Line] = []
        self._thread_id = 0

    def serve(self, chores: Chores) -> None:
        self._chores = chores
        threading.Thread(target=self._run, name="tensorlease", daemon=True).start()

    def exchange(self, method: str, request: bytes) -> Frame:
        """Makes a unary call and returns its last frame."""
        about_to_block()
        if self.end is not None:
            raise from_wire(self.end)
        encoded = encode(Frame(call=1, method=method, request=request))
        try:
            line = self._idle_lines.pop()
        except IndexError:
            if len(self._lines) >= _MAX_LINES and not self.is_own_thread():
                return self.exchange_in_order(method, request)
            line = Line(self.path)
            self._lines.add(line)
        try:
            answer = line.exchange(encoded)
        except ConnectionError:
            self._discard(line)
            return self._cut_off()
        except BaseException:
            hang_up(line.socket, socket.SHUT_WR)
            threading.Thread(target=self._drain, args=(line, method), daemon=True).start()
            raise
        self._idle_lines.append(line)
        if self.end is not None:
            self._discard_idle_lines()
        return answer

    def exchange_in_order(self, method: str, request: bytes) -> Frame:
        """As `exchange`, but the call arrives after all that were started before it."""
        about_to_block()
        answer: concurrent.futures.Future[Frame] = concurrent.futures.Future()

        def hand_over(frame: Frame) -> None:
            if not resolve(answer, frame) and frame.HasField("reply"):
                self._chores.unclaimed(method, frame.reply)

        call = self.start(method, request, hand_over)
        try:
            return self.wait(answer, None, method)
        except BaseException:
            if not answer.cancel():
                hand_over(answer.result())
            self.send(Frame(call=call, cancel=True))
            raise

    def start(
        self, method: str, request: bytes, handler: Callable[[Frame], None], window: int = 0
    ) -> int:
        """Starts a call, a stream if it has a window. The lane's thread hands it its frames."""
        call = next(self._numbers)
        encoded = encode(Frame(call=call, method=method, request=request, window=window))

        def handle(frame: Frame) -> None:
            if not (window and frame.HasField("reply")):
                del self._handlers[call]
            handler(frame)

        with self._lock:
            if self.end is not None:
                raise from_wire(self.end)
            # No interrupt can come between these two, so the handler is sure to be called.
            self._handlers[call] = handle
            self._outbox.append((encoded, []))
        self._push()
        return call

    def send(self, frame: Frame) -> None:
        """Sends a cancel or a credit."""
        if self.end is None and self.pid == os.getpid():
            self._outbox.append((encode(frame), []))
            self._push()

    def soon(self, errand: Callable[[], object]) -> None:
        """Has the lane's thread run something. It takes no lock, so finalizers may call it."""
        if self.end is None and self.pid == os.getpid():
            self._errands.append(errand)
            self._ring()

    def wait(self, future: concurrent.futures.Future[T], deadline: Deadline, awaited: str) -> T:
        """Waits for something that the lane's thread brings about."""
        if not future.done():
            about_to_block()
            if self.is_own_thread():
                raise invalid(f"a future's callback cannot wait for {awaited}: use another thread")
            with contextlib.suppress(concurrent.futures.TimeoutError):
                future.exception(seconds_left(deadline))
            if not future.done():
                raise timed_out(awaited)
        return future.result()

    def take(self, inbox: Inbox[T], deadline: Deadline, awaited: str) -> T:
        taker = inbox.take()
        try:
            return self.wait(taker, deadline, awaited)
        except BaseException:
            inbox.withdraw(taker)
            raise

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread_id

    def close(self, why: pb.Error) -> None:
        """Fails all calls, now and later. It takes no lock, so finalizers may call it."""
        if self.end is None and self.pid == os.getpid():
            self.end = why
            hang_up(self._socket)

    def lose_daemon(self) -> None:
        self.close(self._daemon_gone())

    def disown(self) -> None:
        """In a forked child: lets go of the parent's sockets, and sends nothing."""
        for line in list(self._lines):
            line.socket.close()
        self._close_sockets()

    def _daemon_gone(self) -> pb.Error:
        return pb.Error(
            reason=pb.REASON_DAEMON_UNAVAILABLE,
            message=f"the tensorlease daemon at {self.path} went away. Connect again.",
            retryable=True,
        )

    def _cut_off(self) -> Frame:
        """The last frame of a call whose connection ended."""
        frame = Frame(error=self.end or self._daemon_gone())
        frame.error.outcome = pb.OUTCOME_UNKNOWN
        return frame

    def _drain(self, line: Line, method: str) -> None:
        answer = line.drain()
        self._discard(line)
        if answer is not None and answer.HasField("reply"):
            self._chores.unclaimed(method, answer.reply)

    def _discard(self, line: Line) -> None:
        self._lines.discard(line)
        line.socket.close()

    def _discard_idle_lines(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._discard(self._idle_lines.pop())

    def _push(self) -> None:
        self._flush()
        if self._outbox:
            self._ring()

    def _flush(self) -> None:
        """Sends what the socket takes. Interrupted anywhere, it can be run again."""
        with self._lock, contextlib.suppress(BlockingIOError, ConnectionError):
            if self._is_flushing:  # A signal handler has come in on top of this very loop.
                return
            try:
                self._is_flushing = True
                while self._outbox and self.end is None:
                    encoded, sent = self._outbox[0]
                    if rest := memoryview(encoded)[sum(sent) :]:
                        # Sending and counting are one step in C.
                        sent.extend(map(self._socket.send, [rest], [socket.MSG_NOSIGNAL]))
                    else:
                        self._outbox.popleft()
            finally:
                self._is_flushing = False

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell_push.send(b"\0", socket.MSG_NOSIGNAL)

    def _run(self) -> None:
        self._thread_id = threading.get_ident()
        try:
            self._pump()
        finally:
            if self.pid == os.getpid():
                self._wind_up()
            # Under gevent this is a greenlet, which a forked child inherits alive. It must not
            # end there, since `threading` has forgotten it and would fail to clean it up.
            while self.pid != os.getpid():
                time.sleep(3600)

    def _pump(self) -> None:
        received = bytearray()
        next_tick = time.monotonic() + TICK_SECONDS
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        while self.end is None and self.pid == os.getpid():
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._outbox else 0))
            ready = dict(poller.poll(max(next_tick - time.monotonic(), 0) * 1000))
            if self.pid != os.getpid():
                return
            if self._bell.fileno() in ready:
                self._bell.recv(4096)
            if self._socket.fileno() in ready:
                self._read(received)
            if self._outbox:
                self._flush()
            while self._errands:
                _guarded(self._errands.popleft())
            if time.monotonic() >= next_tick:
                _guarded(self._chores.tick)
                next_tick = time.monotonic() + TICK_SECONDS

    def _read(self, received: bytearray) -> None:
        try:
            data = self._socket.recv(256 << 10)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self.lose_daemon()
        received += data
        while (frame := pop_frame(received)) is not None:
            if frame.call in self._handlers:
                _guarded(self._handlers[frame.call], frame)

    def _wind_up(self) -> None:
        self.lose_daemon()
        for line in list(self._lines):
            hang_up(line.socket)
        self._discard_idle_lines()
        with self._lock:
            self._close_sockets()
            self._outbox.clear()
            calls = list(self._handlers)
        for call in calls:
            _guarded(self._handlers[call], self._cut_off())
        self._errands.clear()
        self._chores.ended()

    def _close_sockets(self) -> None:
        for connection in (self._socket, self._bell, self._bell_push):
            connection.close()


def _guarded(function: Callable[..., object], *arguments: object) -> None:
    """One failing chore must not stop the thread that all calls depend on."""
    try:
        function(*arguments)
    except Exception:
        _log.exception("unexpected error on the client's thread")
