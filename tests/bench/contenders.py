"""The ways in which Python can send a tensor to a model, each in its best form.

A contender is a context manager that sets up what can be kept, and yields a function for one
request. That function fills the whole input with a value, runs the model and returns the last
element of the output.
"""

import queue
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np

import tensorlease
from bench.by_hand import ByHand, Port
from bench.rig import Rig
from bench.workloads import Workload

Request = Callable[[int], float]
Contender = Callable[[Workload], AbstractContextManager[Request]]

IO_INFER = "tensorlease io.infer"
WITHOUT_POLLING = "tensorlease io.infer, no polling"
WITHOUT_HTTP = "tensorlease io.infer, no HTTP port"
MODEL_INFER = "tensorlease model.infer"
DROP_IN = "tritonclient, kept region, on the socket"
INLINE_DROP_IN = "tritonclient, inline, on the socket"
REFERENCE = "tritonclient, kept region, gRPC"
KEPT_HTTP = "tritonclient, kept region, HTTP"
KEPT = (KEPT_HTTP, REFERENCE, "tritonclient, kept region, stream")
PER_REQUEST = ("tritonclient, region per request, HTTP", "tritonclient, region per request, gRPC")
INLINE = ("tritonclient, inline, HTTP", "tritonclient, inline, gRPC")
COPYING = "tritonclient, copy to kept region, HTTP"


def contenders(rig: Rig) -> dict[str, Contender]:
    """All but those that need a daemon with other than the default settings."""
    http, grpc = rig.ports
    socket = Port("gRPC", rig.daemon.target)
    return {
        IO_INFER: partial(lease_infer, rig.daemon.socket),
        MODEL_INFER: partial(model_infer, rig.daemon.socket),
        DROP_IN: partial(kept_region, socket),
        INLINE_DROP_IN: partial(inline, socket),
        KEPT[0]: partial(kept_region, http),
        KEPT[1]: partial(kept_region, grpc),
        KEPT[2]: partial(kept_region_on_stream, grpc),
        COPYING: partial(copy_to_kept_region, http),
        PER_REQUEST[0]: partial(region_per_request, http),
        PER_REQUEST[1]: partial(region_per_request, grpc),
        INLINE[0]: partial(inline, http),
        INLINE[1]: partial(inline, grpc),
    }


def with_other_settings(rig: Rig) -> dict[str, Contender]:
    return {
        WITHOUT_POLLING: partial(lease_infer, rig.daemon_without_polling.socket),
        WITHOUT_HTTP: partial(lease_infer, rig.daemon_without_http.socket),
    }


def chosen(rig: Rig, *names: str) -> dict[str, Contender]:
    everyone = contenders(rig)
    return {name: everyone[name] for name in names}


def main_ways(rig: Rig) -> dict[str, Contender]:
    return chosen(rig, IO_INFER, MODEL_INFER, KEPT_HTTP, REFERENCE, *INLINE)


@contextmanager
def lease_infer(socket: str, work: Workload) -> Iterator[Request]:
    given, wanted = work.input.name, work.output.name
    with (
        tensorlease.connect(socket) as client,
        client.model(work.model).lease(shapes={given: work.input.shape}) as io,
    ):

        def request(value: int) -> float:
            io[given].fill(value)
            return io.infer()[wanted].item(-1)

        yield request


@contextmanager
def model_infer(socket: str, work: Workload) -> Iterator[Request]:
    given, wanted = work.input.name, work.output.name
    data = np.empty(work.input.shape, work.input.dtype)
    with tensorlease.connect(socket) as client:
        model = client.model(work.model)

        def request(value: int) -> float:
            data.fill(value)
            return model.infer({given: data})[wanted].item(-1)

        yield request


@contextmanager
def inline(port: Port, work: Workload) -> Iterator[Request]:
    data = np.empty(work.input.shape, work.input.dtype)
    inputs, outputs = port.request_objects(work)
    with port.connect() as client:

        def request(value: int) -> float:
            data.fill(value)
            inputs[0].set_data_from_numpy(data)
            result = client.infer(work.model, inputs, outputs=outputs)
            return result.as_numpy(work.output.name).item(-1)

        yield request


@contextmanager
def kept_region(port: Port, work: Workload) -> Iterator[Request]:
    with port.connect() as client:
        by_hand = ByHand(port, client, work)
        with by_hand.region() as (shared, answer):

            def request(value: int) -> float:
                shared.fill(value)
                by_hand.infer()
                return answer.item(-1)

            yield request


@contextmanager
def kept_region_on_stream(port: Port, work: Workload) -> Iterator[Request]:
    errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    with port.connect() as client:
        by_hand = ByHand(port, client, work)
        client.start_stream(lambda result, error: errors.put(error))
        with by_hand.region() as (shared, answer):

            def request(value: int) -> float:
                shared.fill(value)
                client.async_stream_infer(work.model, by_hand.inputs, outputs=by_hand.outputs)
                if error := errors.get():
                    raise error
                return answer.item(-1)

            yield request


@contextmanager
def copy_to_kept_region(port: Port, work: Workload) -> Iterator[Request]:
    data = np.empty(work.input.shape, work.input.dtype)
    with port.connect() as client:
        by_hand = ByHand(port, client, work)
        with by_hand.region() as (shared, answer):

            def request(value: int) -> float:
                data.fill(value)
                shared[...] = data
                by_hand.infer()
                return answer.item(-1)

            yield request


@contextmanager
def region_per_request(port: Port, work: Workload) -> Iterator[Request]:
    with port.connect() as client:
        by_hand = ByHand(port, client, work)

        def request(value: int) -> float:
            with by_hand.region() as (shared, answer):
                shared.fill(value)
                by_hand.infer()
                return answer.item(-1)

        yield request
