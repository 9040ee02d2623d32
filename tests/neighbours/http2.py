"""Just enough HTTP/2 to be a careless gRPC client, which no gRPC library will be."""

import collections
import itertools
import socket
import struct

import hpack

from support import DEADLINE

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
CANCEL = 8
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 3, 4
FIRST_WINDOW, LARGEST_FRAME = 65535, 16384
# Whether a gRPC message is compressed, and its length.
PREFIX = struct.Struct(">BI")


class DeafConnection:
    """Makes calls, sees their headers, and accepts no byte of a response until told to."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(DEADLINE)
        self.socket.connect(path)
        self.settings = {}
        # Streams that the daemon has begun to answer, and those that it has ended.
        self.answered, self.refused = set(), set()
        self.headers = collections.defaultdict(dict)
        self._bodies = collections.defaultdict(bytearray)
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder()
        self._reader = self.socket.makefile("rb")
        self._streams = itertools.count(1, 2)
        # What may yet be sent on each stream; 0 is the whole connection.
        self._windows = collections.defaultdict(lambda: FIRST_WINDOW)
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, 0))
        while self.receive() != (SETTINGS, ACK):
            pass

    def close(self):
        self._reader.close()
        self.socket.close()

    def start(self, method, request):
        message = request.SerializeToString()
        return self.start_raw(method, PREFIX.pack(0, len(message)) + message)

    def start_raw(self, method, body, *, end=True, headers=()):
        stream = self.open(method, headers)
        self._write(stream, body, END_STREAM if end else 0)
        return stream

    def cancel(self, stream):
        self._send(RST_STREAM, 0, stream, struct.pack(">I", CANCEL))

    def reason_for(self, stream):
        """Waits for the refusal of a call."""
        while stream not in self.refused:
            self.receive()
        return self.headers[stream]["tensorlease-reason"]

    def await_room(self, stream, byte_size):
        while self._windows[stream] < byte_size:
            self.receive()

    def room_on_connection(self):
        """How much may yet be sent, once the daemon has acted on all that was."""
        # It may answer a ping before it has acted on what came with it.
        for _ in range(2):
            self._send(PING, 0, 0, bytes(8))
            while self.receive() != (PING, ACK):
                pass
        return self._windows[0]

    def say_goodbye(self):
        self._send(GOAWAY, 0, 0, bytes(8))

    def read_reply(self, stream):
        for window in 0, stream:
            self._send(WINDOW_UPDATE, 0, window, struct.pack(">I", 1 << 30))
        while stream not in self.refused:
            self.receive()
        return bytes(self._bodies[stream])

    def start_and_never_finish(self, method, byte_size):
        stream = self.open(method)
        self._write(stream, PREFIX.pack(0, byte_size + 1))
        for _ in range(byte_size // LARGEST_FRAME):
            self._write(stream, bytes(LARGEST_FRAME))

    def receive(self):
        """Acts on one frame, and returns its kind and flags."""
        length, kind, flags, stream = struct.unpack(">3sBBI", self._reader.read(9))
        payload = self._reader.read(int.from_bytes(length, "big"))
        if kind == SETTINGS and not flags & ACK:
            self.settings.update(struct.iter_unpack(">HI", payload))
            self._send(SETTINGS, ACK, 0)
        elif kind == PING and not flags & ACK:
            self._send(PING, ACK, 0, payload)
        elif kind == DATA:
            self._bodies[stream] += payload
        elif kind == WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload, "big")
        elif kind in (HEADERS, RST_STREAM):
            self.answered.add(stream)
            self.headers[stream].update(self._decoder.decode(payload) if kind == HEADERS else ())
            if kind == RST_STREAM or flags & END_STREAM:
                self.refused.add(stream)
        return kind, flags

    def open(self, method, more_headers=()):
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": f"/tensorlease.v1.TensorLeaseService/{method}",
            ":authority": "localhost",
            "content-type": "application/grpc",
            "te": "trailers",
        }
        block = self._encoder.encode([*headers.items(), *more_headers])
        stream = next(self._streams)
        self._send(HEADERS, END_HEADERS, stream, block)
        return stream

    def _write(self, stream, data, flags=0):
        while stream not in self.refused:
            if min(self._windows[0], self._windows[stream]) >= len(data):
                self._windows[0] -= len(data)
                self._windows[stream] -= len(data)
                self._send(DATA, flags, stream, data)
                return
            self.receive()

    def _send(self, kind, flags, stream, payload=b""):
        header = len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream)
        self.socket.sendall(header + payload)
