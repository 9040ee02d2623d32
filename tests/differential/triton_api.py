"""Sends requests through Triton's gRPC API, to Triton itself or to the daemon's socket."""

import functools
import math
import mmap
import os
import queue
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2 as wire
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from api.tensors import DATATYPES, DTYPES, encode
from differential.calls import Call, Failure, Output, Request, Response
from differential.memory import ROOM, SIZE, Memory
from support import DEADLINE, wait_until
from support.paths import SHM
from tensorlease.v1 import tensorlease_pb2 as pb

PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}
FINAL = "triton_final_response"


class TritonApi:
    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        self._stub = GRPCInferenceServiceStub(self._channel)
        self._futures: list[grpc.Future] = []  # gRPC cancels a call that no one refers to.
        self._readers: list[threading.Thread] = []
        self._file: Path | None = None

    def send(self, requests: Sequence[Request], *, stream: bool = False) -> list[Call]:
        """Sends them all without waiting: as unary calls, or in order on one new stream."""
        calls = [Call(request) for request in requests]
        if stream:
            self._start_stream(calls)
            return calls
        for call in calls:
            self._futures.append(self._stub.ModelInfer.future(self._message(call)))
            self._futures[-1].add_done_callback(functools.partial(self._on_reply, call))
        return calls

    def close(self) -> None:
        try:
            if self._file and all(future.done() for future in self._futures):
                wait_until(self._unregister, "Triton to let go of the region")
            # Cancelling a stream can crash Triton, so each gets a moment to end by itself.
            for reader in self._readers:
                reader.join(2)
        finally:
            self._channel.close()
            if self._file:
                self._file.unlink()

    @functools.cached_property
    def _memory(self) -> Memory:
        descriptor, path = tempfile.mkstemp(dir=SHM, prefix="differential-")
        self._file = Path(path)
        os.ftruncate(descriptor, SIZE)
        mapping = mmap.mmap(descriptor, SIZE)
        os.close(descriptor)
        name = self._file.name
        region = wire.SystemSharedMemoryRegisterRequest(name=name, key=name, byte_size=SIZE)
        self._stub.SystemSharedMemoryRegister(region, timeout=DEADLINE)
        return Memory(mapping)

    def _unregister(self) -> bool:
        request = wire.SystemSharedMemoryUnregisterRequest(name=self._file.name)
        try:
            self._stub.SystemSharedMemoryUnregister(request, timeout=DEADLINE)
        except grpc.RpcError as error:
            return "in use" not in error.details()
        return True

    def _message(self, call: Call) -> wire.ModelInferRequest:
        request = call.request
        message = wire.ModelInferRequest(
            model_name=request.model,
            model_version=request.version,
            id=request.id,
            parameters=as_parameters(**request.parameters, **scheduling(request)),
        )
        for name, array in request.inputs.items():
            data, place = encode(array), {}
            if request.shared_memory and data:
                place = self._place(self._memory.put(data), len(data))
            else:
                message.raw_input_contents.append(data)
            datatype = pb.DataType.Name(DATATYPES[array.dtype]).removeprefix("DATA_TYPE_")
            message.inputs.add(name=name, datatype=datatype, shape=array.shape, parameters=place)
        # Triton does not say how many bytes of strings it wrote.
        strings = any(array.dtype == object for array in request.inputs.values())
        for name in request.outputs:
            place = {}
            if request.shared_memory and not request.decoupled and not strings:
                call.rooms[name] = self._memory.reserve()
                place = self._place(call.rooms[name], ROOM)
            message.outputs.add(name=name, parameters=place)
        return message

    def _place(self, offset: int, size: int) -> dict[str, dict[str, object]]:
        return as_parameters(
            shared_memory_region=self._file.name,
            shared_memory_offset=offset,
            shared_memory_byte_size=size,
        )

    def _on_reply(self, call: Call, future: grpc.Future) -> None:
        if future.code() == grpc.StatusCode.OK:
            call.finish(self._read(call, future.result()))
        else:
            call.finish(Failure(future.details(), future.code().name))

    def _start_stream(self, calls: list[Call]) -> None:
        outgoing = queue.SimpleQueue()
        for call in calls:
            outgoing.put(self._message(call))
        replies = self._stub.ModelStreamInfer(iter(outgoing.get, None))

        def read() -> None:
            try:
                self._read_stream(calls, replies, lambda: outgoing.put(None))
            except grpc.RpcError as error:
                outgoing.put(None)
                for call in calls:
                    call.finish(Failure(f"the stream broke: {error.details()}"))

        self._readers.append(threading.Thread(target=read, daemon=True))
        self._readers[-1].start()

    def _read_stream(self, calls: list[Call], replies: Iterable, close_writes) -> None:
        """Answers are matched by position unless the model is decoupled, so their order counts."""
        by_id = {call.request.id: call for call in calls}
        finished = 0
        for reply in replies:
            response = reply.infer_response
            decoupled = calls[0].request.decoupled
            call = by_id[response.id] if decoupled else calls[finished]
            if reply.error_message:
                call.answers.append(Failure(reply.error_message))
            elif response.outputs or not decoupled:
                call.answers.append(self._read(call, response))
            final = response.parameters.get(FINAL)
            if not decoupled or (final.bool_param if final else reply.error_message):
                call.finish()
                finished += 1
                if finished == len(calls):
                    close_writes()

    def _read(self, call: Call, response: wire.ModelInferResponse) -> Response:
        outputs = {}
        for tensor, data in zip(response.outputs, response.raw_output_contents, strict=True):
            if tensor.name in call.rooms:
                width = DTYPES[pb.DataType.Value(f"DATA_TYPE_{tensor.datatype}")].itemsize
                data = self._memory.get(call.rooms[tensor.name], width * math.prod(tensor.shape))
            outputs[tensor.name] = Output(tensor.datatype, tuple(tensor.shape), data)
        parameters = {
            name: getattr(value, value.WhichOneof("parameter_choice"))
            for name, value in response.parameters.items()
            if name != FINAL
        }
        return Response(
            response.model_name, response.model_version, response.id, outputs, parameters
        )


def scheduling(request: Request) -> dict[str, bool | int | str]:
    found = {"triton_enable_empty_final_response": True} if request.decoupled else {}
    if sequence := request.sequence:
        # Triton takes the 64 bits of a signed number as unsigned.
        if isinstance(sequence, int) and sequence >= 2**63:
            sequence -= 2**64
        found |= {
            "sequence_id": sequence,
            "sequence_start": request.start,
            "sequence_end": request.end,
        }
    return found


def as_parameters(**values: bool | int | str) -> dict[str, dict[str, object]]:
    return {name: {PARAMETER_FIELDS[type(value)]: value} for name, value in values.items()}
