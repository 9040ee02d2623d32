"""The direct lane. It has no thread: it reads only while someone waits for a reply."""

import collections
import itertools
import socket
import struct

from api.wire import Refusal, response_type
from support import DEADLINE
from tensorlease.v1.lane_pb2 import Frame

LENGTH = struct.Struct("<I")


def framed(payload):
    return LENGTH.pack(len(payload)) + payload


class LaneWire:
    def __init__(self, socket_path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(DEADLINE)
        try:
            self.socket.connect(f"{socket_path}.lane")
        except OSError:
            self.socket.close()
            raise
        self.unread = collections.defaultdict(collections.deque)
        self._reader = self.socket.makefile("rb")
        self._numbers = itertools.count(1)

    def start(self, method, request, window=0):
        call = LaneCall(self, next(self._numbers), response_type(method))
        self.send(
            call=call.number, method=method, window=window, request=request.SerializeToString()
        )
        return call

    def send(self, **fields):
        self.socket.sendall(framed(Frame(**fields).SerializeToString()))

    def receive(self, number):
        """The next frame of one call. Those of other calls are kept in `unread`."""
        while not self.unread[number]:
            (length,) = LENGTH.unpack(self._read(LENGTH.size))
            frame = Frame.FromString(self._read(length))
            self.unread[frame.call].append(frame)
        return self.unread[number].popleft()

    def close(self):
        self._reader.close()
        self.socket.close()

    def _read(self, size):
        data = self._reader.read(size)
        if len(data) < size:
            raise ConnectionError("the daemon closed the lane")
        return data


class LaneCall:
    def __init__(self, wire, number, response):
        self.number = number
        self._wire = wire
        self._response = response

    def __iter__(self):
        return self

    def __next__(self):
        frame = self._wire.receive(self.number)
        if frame.HasField("error"):
            raise Refusal(frame.error)
        if frame.end:
            raise StopIteration
        assert frame.WhichOneof("body") == "reply"
        return self._response.FromString(frame.reply)

    def result(self):
        return next(self)

    def cancel(self):
        self._wire.send(call=self.number, cancel=True)

    def credit(self, replies):
        self._wire.send(call=self.number, credit=replies)
