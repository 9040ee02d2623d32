"""The sockets to one daemon process: the one that is shared, and the lines of blocking calls.

When that daemon goes, they tell which requests it provably never had. A frame was not had if the
socket did not take all of it, or if it was the last and the kernel reports a reset, which on a
Unix socket means that the peer closed with bytes unread.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tensorlease._line import Line, UndeliveredError, dial, hang_up, pop_frame
from tensorlease._waiting import Deadline
from tensorlease.v1.lane_pb2 import Frame

_MAX_LINES = 16


class Parcel(NamedTuple):
    call: int
    """The call that it starts, or 0."""
    encoded: bytes
    sent: list[int]


class Connection:
    def __init__(self, path: str) -> None:
        self.socket = dial(path, wait=True)
        self.outbox: deque[Parcel] = deque()
        self.is_broken = False
        self._path = path
        self._received = bytearray()
        self._is_flushing = False
        self._last_sent = 0
        self._was_reset = False
        self._lines: set[Line] = set()
        self._idle_lines: list[Line] = []

    def exchange(
        self, encoded: bytes, deadline: Deadline, unclaimed: Callable[[Frame], None], urgent: bool
    ) -> Frame:
        """Makes a call on a line. Raises UndeliveredError, UnansweredError or EOFError."""
        try:
            line = self._idle_lines.pop()
        except IndexError:
            line = self._add_line(urgent)
        try:
            answer = line.exchange(encoded, deadline)
        except (UndeliveredError, EOFError):
            self._discard(line)
            raise
        except BaseException:
            hang_up(line.socket, socket.SHUT_WR)
            threading.Thread(target=self._drain, args=(line, unclaimed), daemon=True).start()
            raise
        self._idle_lines.append(line)
        if self.is_broken:
            self._discard_idle_lines()
        return answer

    def flush(self) -> None:
        """Sends what the socket takes, under the lane's lock. Interrupted, it can be run again."""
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
        """The calls that the daemon provably never had."""
        calls = {call for call, encoded, sent in self.outbox if sum(sent) < len(encoded)}
        if self._was_reset:
            is_begun = self.outbox and self.outbox[0].sent
            calls.add(self.outbox[0].call if is_begun else self._last_sent)
        return calls

    def hang_up_lines(self) -> None:
        for line in list(self._lines):
            hang_up(line.socket)

    def close(self) -> None:
        """Lines in use are left to their callers, whose replies may still be on the way."""
        self.is_broken = True
        self.socket.close()
        self._discard_idle_lines()

    def disown(self) -> None:
        """In a forked child: lets go of the parent's sockets, and sends nothing."""
        self.socket.close()
        for line in list(self._lines):
            line.socket.close()

    def _add_line(self, urgent: bool) -> Line:
        if len(self._lines) >= _MAX_LINES and not urgent:
            raise UndeliveredError
        line = None
        try:
            line = Line(self._path)
            self._lines.add(line)
            # Fails if our daemon has gone. The line may then be to the next, before the resuming.
            self.socket.send(b"", socket.MSG_NOSIGNAL)
        except OSError:
            if line is not None:
                self._discard(line)
            raise UndeliveredError from None
        return line

    def _drain(self, line: Line, unclaimed: Callable[[Frame], None]) -> None:
        answer = line.drain()
        self._discard(line)
        if answer is not None:
            unclaimed(answer)

    def _discard(self, line: Line) -> None:
        self._lines.discard(line)
        line.socket.close()

    def _discard_idle_lines(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._discard(self._idle_lines.pop())
