"""A relay in front of the real Triton that has fields and methods which no release has yet."""

import concurrent.futures

import grpc
from google.protobuf.wrappers_pb2 import StringValue

SERVICE = "/inference.GRPCInferenceService/"
# Field 1000, holding text.
NEW_FIELD = b"\xc2\x3e\x0cfrom 2.999.0"


def text(value):
    return StringValue(value=value).SerializeToString()


class LaterTriton(grpc.GenericRpcHandler):
    """Adds NEW_FIELD to every reply. `Reverse` reverses each text, and fails on an empty one.

    `requests` and `headers` hold what the latest call of each method brought.
    """

    def __init__(self, real_address):
        self.requests = {}
        self.headers = {}
        self._channel = grpc.insecure_channel(real_address, [("grpc.use_local_subchannel_pool", 1)])
        self._threads = concurrent.futures.ThreadPoolExecutor(8)
        self._server = grpc.server(self._threads, handlers=[self])
        self.grpc_address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self._server.stop(None).wait()
        self._channel.close()
        self._threads.shutdown()

    def service(self, details):
        method = details.method.removeprefix(SERVICE)
        self.headers[method] = dict(details.invocation_metadata)
        serve = self._reverse if method == "Reverse" else self._relay
        return grpc.stream_stream_rpc_method_handler(
            lambda requests, context: serve(method, self._noted(method, requests), context)
        )

    def _noted(self, method, requests):
        for request in requests:
            self.requests[method] = request
            yield request

    def _reverse(self, _method, requests, context):
        for request in requests:
            if not request:
                context.abort(grpc.StatusCode.OUT_OF_RANGE, "nothing to reverse")
            yield text(StringValue.FromString(request).value[::-1])

    def _relay(self, method, requests, context):
        try:
            for reply in self._channel.stream_stream(SERVICE + method)(requests):
                yield reply + NEW_FIELD
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
