"""The lane's framing, and a connection that carries one blocking call at a time."""

from __future__ import annotations

import contextlib
import math
import select
import socket
import struct
import time

from tensorlease._errors import Reason, failure
from tensorlease.v1.lane_pb2 import Frame

LENGTH = struct.Struct("<I")
_MAX_FRAME_BYTES = 64 << 20
_ONE_READ = (64 << 10,)
_LONGEST_POLL = 86400.0
"""In seconds. Its milliseconds must fit an int."""

_HINTS: dict[type[OSError], str] = {
    FileNotFoundError: "Start `tensorlease serve`, or set TENSORLEASE_SOCKET to its socket.",
    ConnectionRefusedError: "The daemon is not running. Start `tensorlease serve`.",
    PermissionError: "Add this user to the group that owns the socket.",
}


class UndeliveredError(Exception):
    """The daemon certainly did not receive the request."""


class UnansweredError(Exception):
    """A deadline passed in mid-exchange."""


def encode(frame: Frame) -> bytes:
    body = frame.SerializeToString()
    if len(body) > _MAX_FRAME_BYTES:
        raise failure(
            Reason.LIMIT_EXCEEDED,
            f"a request of {len(body)} bytes is above the limit of {_MAX_FRAME_BYTES >> 20} MiB. "
            "Give its large tensors room in the lease, with shapes= or byte_sizes=.",
        )
    return LENGTH.pack(len(body)) + body


def pop_frame(received: bytearray) -> Frame | None:
    """Removes and returns the first frame of the bytes received, if it is complete."""
    if len(received) < LENGTH.size:
        return None
    end = LENGTH.size + LENGTH.unpack_from(received)[0]
    if len(received) < end:
        return None
    frame = Frame.FromString(bytes(received[LENGTH.size : end]))
    del received[:end]
    return frame


def dial(path: str, *, wait: bool) -> socket.socket:
    """Connects to the lane of the daemon whose socket is at `path`, which may have a backlog."""
    connection = None
    try:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        connection.setblocking(wait)
        connection.connect(path + ".lane")
        connection.setblocking(False)
    except OSError as error:
        if connection is not None:
            connection.close()
        hint = _HINTS.get(type(error), "")
        message = (
            f"cannot reach the tensorlease daemon at {path}: {error.strerror or error}. {hint}"
        )
        raise failure(Reason.DAEMON_UNAVAILABLE, message.rstrip()) from None
    return connection


def hang_up(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Unlike closing, this wakes a thread that reads, and works while a child has the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(how)


class CallSocket:
    """A connection on which the calling thread sends a request and reads the answer itself."""

    def __init__(self, path: str) -> None:
        self.socket = dial(path, wait=False)
        self._received: list[bytes] = []
        self._poller = select.poll()
        self._poller.register(self.socket, select.POLLIN)

    def exchange(self, request: bytes, until: float = math.inf) -> Frame:
        """Sends an encoded frame and returns the answer. Raises EOFError if it is cut off."""
        try:
            sent = self.socket.send(request, socket.MSG_NOSIGNAL)
            if sent < len(request):
                self._send_rest(memoryview(request)[sent:], until)
            data = self._receive(until)
        except ConnectionError:  # The daemon closed with some of the request unread.
            raise UndeliveredError from None
        while len(data) < LENGTH.size:
            data += self._receive(until)
        missing = LENGTH.size + LENGTH.unpack_from(data)[0] - len(data)
        if missing:
            while missing > 0:
                missing -= len(self._receive(until))
            data = b"".join(self._received)
        answer = Frame.FromString(data[LENGTH.size :])
        self._received.clear()
        return answer

    def drain(self) -> Frame | None:
        """Reads an abandoned exchange to its end, and returns the answer if one had been sent."""
        with contextlib.suppress(OSError, EOFError):
            while True:
                self._receive(math.inf)
        return pop_frame(bytearray().join(self._received))

    def _send_rest(self, rest: memoryview, until: float) -> None:
        writable = select.poll()
        writable.register(self.socket, select.POLLOUT)
        while rest:
            _wait(writable, until)
            with contextlib.suppress(BlockingIOError):
                rest = rest[self.socket.send(rest, socket.MSG_NOSIGNAL) :]

    def _receive(self, until: float) -> bytes:
        _wait(self._poller, until)
        # This reads and stores in one C call, so that a KeyboardInterrupt cannot lose the bytes.
        self._received.extend(map(self.socket.recv, _ONE_READ))
        if not self._received[-1]:
            raise EOFError
        return self._received[-1]


def _wait(poller: select.poll, until: float) -> None:
    if until == math.inf:
        poller.poll()
        return
    while not poller.poll(min(max(until - time.monotonic(), 0.0), _LONGEST_POLL) * 1000):
        if time.monotonic() >= until:
            raise UnansweredError
