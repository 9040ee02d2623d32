"""A fake for what Triton 2.51 cannot show: a gRPC relay in front of it that plays another release.

Models run in the real server and touch real memory. The fake changes only these answers, as the
source of each release has them:

- before 2.50, an unregister takes a region away under a running request;
- from 2.53, an unregister of a region in use succeeds, but only marks it. The region is still
  listed and still takes requests, until the last of them has finished;
- from 2.68, client shared memory is off without --allow-client-shm=true;
- in any release, --grpc-restricted-protocol refuses calls that lack its header.

A unary request that its caller cancels runs on, as in a backend that never looks at cancellation.
"""

import collections
import concurrent.futures
import contextlib
import re
import threading

import grpc
from tritonclient.grpc import service_pb2 as wire
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

PROTOCOLS = {
    "health": "ServerLive|ServerReady|ModelReady",
    "metadata": "ServerMetadata|ModelMetadata",
    "inference": "ModelInfer|ModelStreamInfer",
    "shared-memory": ".*SharedMemory.*",
    "model-config": "ModelConfig",
    "model-repository": "Repository.*",
    "statistics": "ModelStatistics",
}
GRPC_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
DISABLED = (
    "Client shared memory is disabled. Start the server with '--allow-client-shm=true' to enable."
)


def release_of(version):
    """The first two numbers. What has none behaves as the real server does."""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    return (int(numbers[1]), int(numbers[2])) if numbers else (2, 51)


class Answer(Exception):
    """Ends a call with a gRPC code and a text."""


class FakeTriton(grpc.GenericRpcHandler):
    """`args` are Triton's flags. With `misses_marks`, a marked region stays until it is
    unregistered again, as it does when the last request and the unregister race."""

    def __init__(
        self, real_address, version, args=(), *, misses_marks=False, address="127.0.0.1:0"
    ):
        self.version = version
        self.calls = collections.Counter()
        self.cancelled = threading.Event()
        self.before_inference = lambda: None
        self._release = release_of(version)
        self._flags = dict(arg.removeprefix("--").split("=", 1) for arg in args)
        self._marked = set()
        self._marks_lock = threading.Lock()
        self._closed = threading.Event()

        self._channel = grpc.insecure_channel(real_address, GRPC_OPTIONS)
        self._real = GRPCInferenceServiceStub(self._channel)
        self._threads = concurrent.futures.ThreadPoolExecutor(16)
        self._server = grpc.server(self._threads, handlers=[self], options=GRPC_OPTIONS)
        self.grpc_address = f"127.0.0.1:{self._server.add_insecure_port(address)}"
        self._server.start()
        if not misses_marks:
            self._threads.submit(self._drop_marked_regions)

    def close(self):
        self._closed.set()
        self.stop_listening()
        self._channel.close()
        self._threads.shutdown()

    def stop_listening(self):
        """Gives up the port, as a stopping Triton does. The requests that it has run on."""
        self._server.stop(None).wait()

    def service(self, details):
        method = details.method.rpartition("/")[2]
        if method == "ModelStreamInfer":
            return grpc.stream_stream_rpc_method_handler(
                self._relay_stream,
                wire.ModelInferRequest.FromString,
                wire.ModelStreamInferResponse.SerializeToString,
            )
        return grpc.unary_unary_rpc_method_handler(
            lambda request, context: self._relay(method, request, context),
            getattr(wire, f"{method}Request").FromString,
            getattr(wire, f"{method}Response").SerializeToString,
        )

    def _relay_stream(self, requests, context):
        with self._serving("ModelStreamInfer", context):
            responses = self._real.ModelStreamInfer(requests)
            if not context.add_callback(responses.cancel):
                responses.cancel()
            yield from responses

    def _relay(self, method, request, context):
        with self._serving(method, context):
            match method:
                case "ModelInfer":
                    return self._infer(request, context)
                case "SystemSharedMemoryUnregister":
                    return self._unregister(request)
                case "SystemSharedMemoryStatus":
                    return self._status(request)
            response = getattr(self._real, method)(request)
            if method == "ServerMetadata":
                response.version = self.version
            return response

    @contextlib.contextmanager
    def _serving(self, method, context):
        try:
            self._check_restrictions(method, dict(context.invocation_metadata()))
            self._check_client_shm(method)
            yield
        except Answer as answer:
            context.abort(*answer.args)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        finally:
            self.calls[method] += 1

    def _check_restrictions(self, method, headers):
        if restriction := self._flags.get("grpc-restricted-protocol"):
            groups, key, value = re.split("[:=]", restriction)
            header = f"triton-grpc-protocol-{key}"
            covered = any(re.fullmatch(PROTOCOLS[group], method) for group in groups.split(","))
            if covered and headers.get(header) != value:
                text = f"This protocol is restricted, expecting header '{header}'"
                raise Answer(grpc.StatusCode.UNAVAILABLE, text)

    def _check_client_shm(self, method):
        allowed = self._release < (2, 68) or self._flags.get("allow-client-shm") == "true"
        if method.endswith(("Register", "Unregister")) and not allowed:
            raise Answer(grpc.StatusCode.UNIMPLEMENTED, DISABLED)

    def _infer(self, request, context):
        answered = threading.Event()
        context.add_callback(lambda: answered.is_set() or self.cancelled.set())
        try:
            self.before_inference()
            return self._real.ModelInfer(request)
        finally:
            answered.set()

    def _unregister(self, request):
        if (2, 50) <= self._release < (2, 53):
            return self._real.SystemSharedMemoryUnregister(request)
        everything = wire.SystemSharedMemoryStatusRequest()
        for name in [request.name] if request.name else self._status(everything).regions:
            self._drop_or_mark(name)
        return wire.SystemSharedMemoryUnregisterResponse()

    def _status(self, request):
        with self._marks_lock:
            response = self._real.SystemSharedMemoryStatus(request)
            # The real server cannot be made to let go, but it can seem to have.
            hidden = set(self._marked) if self._release < (2, 50) else set()
        if request.name in hidden:
            text = f"Unable to find system shared memory region: '{request.name}'"
            raise Answer(grpc.StatusCode.NOT_FOUND, text)
        for name in hidden.intersection(response.regions):
            del response.regions[name]
        return response

    def _drop_or_mark(self, name):
        request = wire.SystemSharedMemoryUnregisterRequest(name=name)
        with self._marks_lock:
            try:
                self._real.SystemSharedMemoryUnregister(request)
                self._marked.discard(name)
            except grpc.RpcError as error:
                if "currently in use" not in error.details():
                    raise
                self._marked.add(name)

    def _drop_marked_regions(self):
        while not self._closed.wait(0.01):
            for name in self._marked.copy():
                self._drop_or_mark(name)
