"""The ways to send a tensor to the model `probe`, each in its best form.

A contender is a context manager that sets up what can be kept, and yields a function for one
request. That function fills the whole tensor with a value, runs the model and returns the answer.
"""

import contextlib
import functools
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException

import tensorlease
from support import Daemon, Triton
from support.paths import SHM

MODEL = "probe"
REFERENCE = "tritonclient, kept region, gRPC"
SUM_BYTES = 8

Request = Callable[[int], int]
Contender = Callable[[int], AbstractContextManager[Request]]


def expected_answer(size: int, value: int) -> int:
    return size + 3 * value


def contenders(triton: Triton, over_http: Daemon, over_grpc: Daemon) -> dict[str, Contender]:
    """By name. Each takes the tensor's size in bytes."""
    found: dict[str, Contender] = {}
    for call, ours in [("io.infer", lease_infer), ("model.infer", model_infer)]:
        for route, daemon in [("HTTP", over_http), ("gRPC", over_grpc)]:
            found[f"tensorlease {call}, {route}"] = functools.partial(ours, daemon.socket)
    for way, theirs in [
        ("kept region", kept_region),
        ("region per request", region_per_request),
        ("inline", inline),
    ]:
        for route, api, address in [
            ("HTTP", tritonclient.http, triton.http_address),
            ("gRPC", tritonclient.grpc, triton.grpc_address),
        ]:
            found[f"tritonclient, {way}, {route}"] = functools.partial(theirs, api, address)
    found["tritonclient, copy to kept region, gRPC"] = functools.partial(
        copy_to_kept_region, tritonclient.grpc, triton.grpc_address
    )
    return found


@contextmanager
def lease_infer(socket: str, size: int) -> Iterator[Request]:
    with (
        tensorlease.connect(socket) as client,
        client.model(MODEL).lease(shapes={"DATA": (size,)}) as io,
    ):

        def request(value: int) -> int:
            io["DATA"].fill(value)
            return int(io.infer()["SUM"][0])

        yield request


@contextmanager
def model_infer(socket: str, size: int) -> Iterator[Request]:
    data = np.empty(size, np.uint8)
    with tensorlease.connect(socket) as client:
        model = client.model(MODEL)

        def request(value: int) -> int:
            data.fill(value)
            return int(model.infer({"DATA": data})["SUM"][0])

        yield request


@contextmanager
def inline(api: ModuleType, address: str, size: int) -> Iterator[Request]:
    data = np.empty(size, np.uint8)
    inputs, outputs = [api.InferInput("DATA", [size], "UINT8")], [api.InferRequestedOutput("SUM")]
    with api.InferenceServerClient(address) as client:

        def request(value: int) -> int:
            data.fill(value)
            inputs[0].set_data_from_numpy(data)
            return int(client.infer(MODEL, inputs, outputs=outputs).as_numpy("SUM")[0])

        yield request


@contextmanager
def kept_region(api: ModuleType, address: str, size: int) -> Iterator[Request]:
    with api.InferenceServerClient(address) as client:
        with ByHand(api, client, size, "kept").region() as (shared, infer):

            def request(value: int) -> int:
                shared.fill(value)
                return infer()

            yield request


@contextmanager
def copy_to_kept_region(api: ModuleType, address: str, size: int) -> Iterator[Request]:
    data = np.empty(size, np.uint8)
    with api.InferenceServerClient(address) as client:
        with ByHand(api, client, size, "copy").region() as (shared, infer):

            def request(value: int) -> int:
                data.fill(value)
                shared[:] = data
                return infer()

            yield request


@contextmanager
def region_per_request(api: ModuleType, address: str, size: int) -> Iterator[Request]:
    with api.InferenceServerClient(address) as client:
        by_hand = ByHand(api, client, size, "fresh")

        def request(value: int) -> int:
            with by_hand.region() as (shared, infer):
                shared.fill(value)
                return infer()

        yield request


class ByHand:
    """Shared memory without the daemon: one region for both tensors, and requests built once.

    It maps the file itself, since tritonclient's helpers add a copy and a tracking process.
    """

    def __init__(self, api: ModuleType, client: Any, size: int, label: str) -> None:
        self._client = client
        self._size = size
        self._name = f"bench-{os.getpid()}-{label}-{api.__name__}"
        self._inputs = [api.InferInput("DATA", [size], "UINT8")]
        self._inputs[0].set_shared_memory(self._name, size)
        self._outputs = [api.InferRequestedOutput("SUM")]
        self._outputs[0].set_shared_memory(self._name, SUM_BYTES, offset=size)

    @contextmanager
    def region(self) -> Iterator[tuple[NDArray[np.uint8], Callable[[], int]]]:
        """Yields the input, to write to, and a function that runs the model on it."""
        path, total = SHM / self._name, self._size + SUM_BYTES
        with contextlib.ExitStack() as stack:
            stack.callback(path.unlink, missing_ok=True)
            with path.open("x+b", buffering=0) as file:
                file.truncate(total)
                memory = mmap.mmap(file.fileno(), total, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._client.register_system_shared_memory(self._name, f"/{self._name}", total)
            stack.callback(self._unregister)
            answer = np.frombuffer(memory, np.int64, offset=self._size)

            def infer() -> int:
                self._client.infer(MODEL, self._inputs, outputs=self._outputs)
                return int(answer[0])

            yield np.frombuffer(memory, np.uint8, self._size), infer

    def _unregister(self) -> None:
        # Triton lets go of a region just after it has replied.
        while True:
            try:
                self._client.unregister_system_shared_memory(self._name)
                return
            except InferenceServerException as error:
                if "in use" not in str(error):
                    raise
