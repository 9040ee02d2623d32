"""gRPC, through the generated stub. Every refusal is checked for the code and trailers promised."""

import contextlib
import re

import grpc

from api.wire import Refusal
from support import DEADLINE, ROOT
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.tensorlease_pb2_grpc import TensorLeaseServiceStub

PROTO = (ROOT / "proto/tensorlease/v1/tensorlease.proto").read_text()
CODES = {
    reason: grpc.StatusCode[code]
    for code, reason in re.findall(r"// ([A-Z_]+)\. .*\n(?: *//.*\n)* *REASON_(\w+) =", PROTO)
}
OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # Otherwise all channels of this process would share one connection, and so one identity.
    ("grpc.use_local_subchannel_pool", 1),
    # A fixed flow-control window: a stalled reader must not soak up a whole stream by itself.
    ("grpc.http2.bdp_probe", 0),
)


class GrpcWire:
    def __init__(self, socket_path):
        self.channel = grpc.insecure_channel(f"unix://{socket_path}", OPTIONS)
        self._stub = TensorLeaseServiceStub(self.channel)
        self._calls = []  # gRPC cancels a call that no one refers to.

    def start(self, method, request, deadline=None, metadata=None):
        stub = getattr(self._stub, method)
        begin = getattr(stub, "future", stub)
        if deadline is None and method != "OpenSession":
            deadline = 2 * DEADLINE
        self._calls.append(begin(request, timeout=deadline, metadata=metadata))
        return GrpcCall(self._calls[-1])

    def close(self):
        self.channel.close()
        self._calls.clear()


class GrpcCall:
    def __init__(self, call):
        self._call = call

    def __iter__(self):
        return self

    def __next__(self):
        with self._refusals():
            return next(self._call)

    def result(self):
        with self._refusals():
            return self._call.result()

    def cancel(self):
        self._call.cancel()

    @contextlib.contextmanager
    def _refusals(self):
        try:
            yield
        except (grpc.RpcError, grpc.FutureCancelledError):
            if self._call.cancelled():
                error = pb.Error(reason=pb.REASON_CANCELLED, message="cancelled by this client")
                raise Refusal(error) from None
            trailers = dict(self._call.trailing_metadata() or ())
            if "tensorlease-error-bin" not in trailers:
                raise
            refusal = Refusal(pb.Error.FromString(trailers["tensorlease-error-bin"]))
            assert self._call.code() == CODES[refusal.reason]
            assert trailers["tensorlease-reason"] == f"REASON_{refusal.reason}"
            assert self._call.details()
            raise refusal from None
