"""A fake for what Triton 2.51 cannot show: a relay in front of it that claims another version.

It notes which inference calls their caller cancels, and lets them run on in the real server, as
a backend that never looks at cancellation would. Like releases from 2.53, it answers OK to an
unregister that has to wait for a request.
"""

import concurrent.futures
import threading

import grpc
from tritonclient.grpc import service_pb2


class NewerTriton(grpc.GenericRpcHandler):
    def __init__(self, real_address, version):
        self.version = version
        self.cancelled = threading.Event()
        self.deferred_unregisters = 0
        self._real = grpc.insecure_channel(real_address)
        self._server = grpc.server(concurrent.futures.ThreadPoolExecutor(8), handlers=[self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self._server.stop(None).wait()
        self._real.close()

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(
            lambda request, context: self._relay(details.method, request, context)
        )

    def _relay(self, method, request, context):
        answered = threading.Event()
        if method.endswith("/ModelInfer"):
            context.add_callback(lambda: answered.is_set() or self.cancelled.set())
        try:
            reply = self._real.unary_unary(method)(request)
        except grpc.RpcError as error:
            if "currently in use" in error.details():
                self.deferred_unregisters += 1
                return b""
            context.abort(error.code(), error.details())
        finally:
            answered.set()
        if method.endswith("/ServerMetadata"):
            metadata = service_pb2.ServerMetadataResponse.FromString(reply)
            metadata.version = self.version
            return metadata.SerializeToString()
        return reply
