"""A program that uses the real tritonclient, and knows nothing of the daemon but its address."""

import concurrent.futures
import contextlib
import copyreg
import os
import queue
import sys

import grpc
from tritonclient.grpc import InferenceServerClient, InferenceServerException
from tritonclient.grpc import service_pb2 as wire
from tritonclient.grpc._utils import _get_inference_request

from api.users import CLIENTS
from dropin.memory import PAGE, Region, inline
from dropin.transcript import RecordingStub, Transcript
from support import DEADLINE

CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Otherwise all clients of a process share one connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", int(DEADLINE * 1000)),
    ("grpc.max_reconnect_backoff_ms", 100),
]

# So that an App in another process can hand its results and errors to the test's.
sys.modules[wire.ModelInferResponse.__module__] = wire
copyreg.pickle(InferenceServerException, lambda it: (type(it), (it.message(), it.status())))


class App:
    """With a `uid` it becomes that user for good, so it needs a process of its own."""

    def __init__(self, address, files=None, *, uid=None, groups=(CLIENTS,)):
        self.address = address
        self.files = files
        self.transcript = Transcript()
        self._stack = contextlib.ExitStack()
        self.client = self.connect()
        self.stub = self.client._client_stub
        if uid is not None:
            os.setgroups(groups)
            os.setgid(uid)
            os.setuid(uid)

    def close(self):
        self._stack.close()

    def connect(self):
        """Another client, on a connection of its own."""
        client = InferenceServerClient(self.address, channel_args=CHANNEL_OPTIONS)
        client._client_stub = RecordingStub(client._client_stub, self.transcript)
        self._stack.callback(client.close)
        self._stack.callback(client.stop_stream, cancel_requests=True)
        return client

    def call(self, method, *args, **options):
        """Any method of the client, for an App in another process."""
        return getattr(self.client, method)(*args, **options)

    def register(self, name, file, byte_size=None, offset=0):
        size = file.size - offset if byte_size is None else byte_size
        self.client.register_system_shared_memory(name, file.key, size, offset)
        return Region(name, file, offset)

    def region(self, name="data", size=PAGE):
        return self.register(name, self.files.create(size))

    def unregister(self, name=""):
        self.client.unregister_system_shared_memory(name)

    def names(self):
        return sorted(self.client.get_system_shared_memory_status().regions)

    def infer(self, model, inputs, outputs=None, **options):
        """A dict of inputs travels inline."""
        options.setdefault("client_timeout", DEADLINE)
        return self.client.infer(model, as_inputs(inputs), outputs=outputs, **options)

    def start(self, model, inputs, outputs=None, **options):
        """Gives a future of the result, whose `context` can cancel the call."""
        future = concurrent.futures.Future()

        def finish(result, error):
            return future.set_exception(error) if error else future.set_result(result)

        future.context = self.client.async_infer(
            model, as_inputs(inputs), finish, outputs=outputs, **options
        )
        return future

    def hold(self, gate, model, **request):
        """Starts a request, and returns once it stands at the gate inside its model."""
        before = gate.arrivals
        future = self.start(model, parameters=gate.parameters, **request)
        gate.wait_for_arrival(before + 1)
        return future

    def leave_waiting(self, gate, model, **request):
        """`hold`, for an App in another process."""
        self.hold(gate, model, **request)

    def stream(self, **options):
        return Stream(self.connect(), **options)

    def step(self, model, sequence_id, value, *, start=False, end=False):
        """One step of a sequence. Gives the number that the model answers."""
        flags = {"sequence_id": sequence_id, "sequence_start": start, "sequence_end": end}
        return number(self.infer(model, {"INPUT0": [value]}, **flags))

    def assert_works(self, region, model="echo"):
        value = int.from_bytes(os.urandom(3), "little")
        self.infer(model, **region.io(value))
        assert region.holds_output(value)


class Stream:
    def __init__(self, client, **options):
        self._client = client
        self._replies = queue.SimpleQueue()
        client.start_stream(lambda result, error: self._replies.put(error or result), **options)

    def send(self, model, inputs, outputs=None, **options):
        self._client.async_stream_infer(model, as_inputs(inputs), outputs=outputs, **options)

    def send_message(self, request):
        self._client._stream._enqueue_request(request)

    def take(self):
        reply = self._replies.get(timeout=DEADLINE)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def is_silent(self):
        return self._replies.empty()

    def finish(self):
        """Sends no more, waits for the end, and gives the results and errors not taken yet."""
        self._client.stop_stream()
        return [self._replies.get() for _ in range(self._replies.qsize())]

    def cancel(self):
        self._client.stop_stream(cancel_requests=True)


def as_inputs(inputs):
    if isinstance(inputs, dict):
        return [inline(name, values) for name, values in inputs.items()]
    return inputs


def message(model, inputs, outputs=None, **fields):
    """The request that tritonclient would send, for a test to make into one that it would not."""
    request = _get_inference_request(
        model, as_inputs(inputs), "", "", outputs, 0, False, False, 0, None, None
    )
    request.MergeFrom(wire.ModelInferRequest(**fields))
    return request


def number(result, output="OUTPUT0"):
    return result.as_numpy(output).item()


def parameters(result):
    given = result.get_response().parameters
    return {name: getattr(it, it.WhichOneof("parameter_choice")) for name, it in given.items()}


@contextlib.contextmanager
def fails(code=None, *words):
    """Expects an error with all of these words, and that code unless it is None."""
    try:
        yield
    except grpc.RpcError as error:
        status, text = str(error.code()), error.details()
    except InferenceServerException as error:
        status, text = error.status(), error.message()
    else:
        raise AssertionError(f"the call succeeded, and should have failed with {code} {words}")
    assert code is None or status == f"StatusCode.{code}", f"{status}: {text}"
    for word in words:
        assert str(word) in text
