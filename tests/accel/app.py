"""One of tritonclient's four clients behind blocking calls. It knows nothing of tensorlease."""

import asyncio
import hashlib
import importlib
import inspect
import mmap
import os
import queue

import numpy as np
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

KINDS = ("http", "http.aio", "grpc", "grpc.aio")
MIB = 1 << 20


def digest(array):
    if array is None:
        return None
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return str(array.dtype), array.shape, array.flags.writeable, hashlib.sha1(data).hexdigest()


def fields_of(message):
    """A protobuf message as plain values, with bytes as their digest."""
    if isinstance(message, bytes):
        return len(message), hashlib.sha1(message).hexdigest()
    if hasattr(message, "ListFields"):
        return {field.name: fields_of(value) for field, value in message.ListFields()}
    if hasattr(message, "items"):
        return {key: fields_of(value) for key, value in sorted(message.items())}
    if isinstance(message, str) or not hasattr(message, "__len__"):
        return message
    return [fields_of(each) for each in message]


def describe(outcome):
    """All that a program can learn from a result, a reply or an error."""
    if isinstance(outcome, InferenceServerException):
        return "error", outcome.status(), outcome.message()
    if isinstance(outcome, BaseException):
        return "error", type(outcome).__name__, str(outcome)
    if not hasattr(outcome, "as_numpy"):
        return fields_of(outcome)
    arrays = {}
    for name in ("OUTPUT0", "OUTPUT1", "BOXES", "LABELS", "SUM", "ODD", "PAYLOAD", "absent"):
        try:
            arrays[name] = digest(outcome.as_numpy(name))
        except (KeyError, ValueError) as error:  # It lies in a region.
            arrays[name] = type(error).__name__
    response = fields_of(outcome.get_response())
    output = fields_of(outcome.get_output("OUTPUT0")) if response.get("outputs") else None
    return {name: each for name, each in arrays.items() if each}, response, output


class App:
    def __init__(self, kind, url, **options):
        self.kind = kind
        self.is_http = kind.startswith("http")
        self.triton = importlib.import_module(f"tritonclient.{kind}")
        self.loop = asyncio.new_event_loop()
        self.url = url
        self.client = self.connect(**options)
        self.files = {}

    def connect(self, **options):
        async def make():  # An aio client belongs to the loop that runs.
            return self.triton.InferenceServerClient(self.url, **options)

        return self.loop.run_until_complete(make())

    def call(self, method, *args, client=None, **options):
        result = getattr(client or self.client, method)(*args, **options)
        return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def attempt(self, method, *args, **options):
        try:
            return describe(self.call(method, *args, **options))
        except (InferenceServerException, OSError) as error:
            return describe(error)

    def inputs(self, **arrays):
        inputs = []
        for name, array in arrays.items():
            datatype = np_to_triton_dtype(array.dtype)
            inputs.append(self.triton.InferInput(name, list(array.shape), datatype))
            inputs[-1].set_data_from_numpy(array)
        return inputs

    def outputs(self, *names, **options):
        return [self.triton.InferRequestedOutput(name, **options) for name in names]

    def echoes(self, byte_size=2 * MIB, **options):
        """Whether `identity_uint8` returns that many random bytes."""
        data = np.frombuffer(os.urandom(byte_size), np.uint8)
        result = self.call("infer", "identity_uint8", self.inputs(INPUT0=data), **options)
        return np.array_equal(result.as_numpy("OUTPUT0"), data)

    def send_crowd(self, model, count):
        inputs = self.inputs(INPUT0=np.ones(1, np.int32))
        self._crowd = errors = []
        for _ in range(count):
            self.client.async_infer(model, inputs, lambda result, error: errors.append(error))

    def crowd_errors(self):
        """Has an entry for each answer so far."""
        return [error and str(error) for error in self._crowd.copy()]

    def echoes_asynchronously(self):
        data, answers = np.arange(9, dtype=np.uint8), queue.SimpleQueue()
        inputs = self.inputs(INPUT0=data)
        self.client.async_infer("identity_uint8", inputs, lambda result, error: answers.put(result))
        return np.array_equal(answers.get(timeout=60).as_numpy("OUTPUT0"), data)

    def step(self, sequence, value, start=False, end=False, model="running_sums"):
        inputs = self.inputs(INPUT0=np.array([value], np.int32))
        flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
        return self.call("infer", model, inputs, **flags).as_numpy("OUTPUT0").item()

    def make_region(self, name, key, byte_size):
        """The caller removes the file."""
        with open(f"/dev/shm{key}", "w+b") as file:
            file.truncate(byte_size)
            self.files[name] = np.frombuffer(mmap.mmap(file.fileno(), byte_size), np.uint8)
        self.call("register_system_shared_memory", name, key, byte_size)

    def in_region(self, tensor, region, offset, byte_size=64):
        tensor.set_shared_memory(region, byte_size, offset)
        return tensor

    def request_in(self, inputs, outputs, offset=128):
        """A request to `simple` with its tensors in those regions."""
        triton = self.triton
        return {
            "inputs": [
                self.in_region(triton.InferInput(f"INPUT{n}", [1, 16], "INT32"), inputs, 64 * n)
                for n in (0, 1)
            ],
            "outputs": [
                self.in_region(triton.InferRequestedOutput(f"OUTPUT{n}"), outputs, offset + 64 * n)
                for n in (0, 1)
            ],
        }

    def add_in_region(self, name, first, second, client=None):
        """The sum and the difference, by way of a region of 256 bytes."""
        rows = self.files[name].view(np.int32).reshape(4, 16)
        rows[0], rows[1] = first, second
        self.call("infer", "simple", client=client, **self.request_in(name, name))
        return rows[2:, -1].tolist()

    def stream(self, requests, **options):
        """What a gRPC stream gives for these requests, as results and errors."""
        if self.kind == "grpc":
            answers = []
            self.client.start_stream(
                lambda result, error: answers.append(error or result), **options
            )
            for request in requests:
                self.client.async_stream_infer(**request)
            self.client.stop_stream()
            return answers

        async def send():
            for request in requests:
                yield request

        async def receive():
            responses = self.client.stream_infer(send(), **options)
            return [error or result async for result, error in responses]

        return self.loop.run_until_complete(receive())

    def at_once(self, requests, meanwhile=lambda: None):
        """Has all requests under way before it waits for any. Gives results and errors."""
        if self.kind == "http":
            handles = [self.client.async_infer(**request) for request in requests]
            meanwhile()
            return [_result_or_error(handle.get_result) for handle in handles]
        if self.kind == "grpc":
            boxes = [queue.SimpleQueue() for _ in requests]
            for request, box in zip(requests, boxes, strict=True):
                self.client.async_infer(
                    callback=lambda result, error, box=box: box.put(error or result), **request
                )
            meanwhile()
            return [box.get() for box in boxes]

        async def gather():
            calls = [self.client.infer(**request) for request in requests]
            outcomes = asyncio.gather(*calls, return_exceptions=True)
            await asyncio.to_thread(meanwhile)
            return await outcomes

        return self.loop.run_until_complete(gather())

    def close(self):
        self.call("close")
        self.loop.close()


def _result_or_error(get):
    try:
        return get()
    except InferenceServerException as error:
        return error
