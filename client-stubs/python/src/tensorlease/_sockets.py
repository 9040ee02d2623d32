"""The sockets to one daemon process: the one that is shared, and those of blocking calls.

When that daemon exits, they report which requests it certainly did not receive. That is so if the
socket did not accept the whole frame. It is also so for the last frame if the kernel reports a
reset, which on a Unix socket means that the peer closed with bytes unread.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tensorlease._call_socket import CallSocket, UndeliveredError, dial, hang_up, pop_frame
from tensorlease.v1.lane_pb2 import Frame

_MOST_CALL_SOCKETS = 16


class OutgoingFrame(NamedTuple):
    call: int
    """The call that it starts, or 0."""
    encoded: bytes
    sent: list[int]


class DaemonSockets:
    def __init__(self, path: str) -> None:
        self.socket = dial(path, wait=True)
        self.outbox: deque[OutgoingFrame] = deque()
        self.is_broken = False
        self._path = path
        self._received = bytearray()
        self._is_flushing = False
        self._last_sent = 0
        self._was_reset = False
        self._call_sockets: set[CallSocket] = set()
        self._idle: list[CallSocket] = []

    def exchange(
        self, encoded: bytes, until: float, unclaimed: Callable[[Frame], None], urgent: bool
    ) -> Frame:
        """Makes a blocking call. Raises UndeliveredError, UnansweredError or EOFError."""
        try:
            own = self._idle.pop()
        except IndexError:
            own = self._add_call_socket(urgent)
        try:
            answer = own.exchange(encoded, until)
        except (UndeliveredError, EOFError):
            self._discard(own)
            raise
        except BaseException:
            hang_up(own.socket, socket.SHUT_WR)
            threading.Thread(target=self._drain, args=(own, unclaimed), daemon=True).start()
            raise
        self._idle.append(own)
        if self.is_broken:
            self._discard_idle()
        return answer

    def flush(self) -> None:
        """Sends as much as the socket accepts. It needs the lock, and is safe to run again."""
        if self._is_flushing:  # A signal handler has come in on top of this very loop.
            return
        try:
            self._is_flushing = True
            while self.outbox and not self.is_broken:
                call, encoded, sent = self.outbox[0]
                if rest := memoryview(encoded)[sum(sent) :]:
                    # Sending and counting are one step in C.
                    sent.extend(map(self.socket.send, [rest], [socket.MSG_NOSIGNAL]))
                else:
                    self._last_sent = call
                    self.outbox.popleft()
        except (BlockingIOError, ConnectionError):
            pass
        finally:
            self._is_flushing = False

    def read(self) -> list[Frame]:
        try:
            data = self.socket.recv(256 << 10)
        except BlockingIOError:
            return []
        except ConnectionResetError:
            data, self._was_reset = b"", True
        if not data:
            self.is_broken = True
        self._received += data
        return list(iter(lambda: pop_frame(self._received), None))

    def undelivered(self) -> set[int]:
        """The calls that the daemon certainly did not receive."""
        calls = {call for call, encoded, sent in self.outbox if sum(sent) < len(encoded)}
        if self._was_reset:
            is_begun = self.outbox and self.outbox[0].sent
            calls.add(self.outbox[0].call if is_begun else self._last_sent)
        return calls

    def hang_up_call_sockets(self) -> None:
        for own in list(self._call_sockets):
            hang_up(own.socket)

    def close(self) -> None:
        """Sockets in use are left to their callers, whose replies may still be on the way."""
        self.is_broken = True
        self.socket.close()
        self._discard_idle()

    def disown(self) -> None:
        """In a forked child: lets go of the parent's sockets, and sends nothing."""
        self.socket.close()
        for own in list(self._call_sockets):
            own.socket.close()

    def _add_call_socket(self, urgent: bool) -> CallSocket:
        if len(self._call_sockets) >= _MOST_CALL_SOCKETS and not urgent:
            raise UndeliveredError
        own = None
        try:
            own = CallSocket(self._path)
            self._call_sockets.add(own)
            # Fails if our daemon has gone, since a new socket might reach the next one too early.
            self.socket.send(b"", socket.MSG_NOSIGNAL)
        except OSError:
            if own is not None:
                self._discard(own)
            raise UndeliveredError from None
        return own

    def _drain(self, own: CallSocket, unclaimed: Callable[[Frame], None]) -> None:
        answer = own.drain()
        self._discard(own)
        if answer is not None:
            unclaimed(answer)

    def _discard(self, own: CallSocket) -> None:
        self._call_sockets.discard(own)
        own.socket.close()

    def _discard_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._discard(self._idle.pop())
