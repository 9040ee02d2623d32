"""Sends requests through the daemon's own API, on the lane."""

import contextlib
import functools
import itertools
import socket
import threading
from collections.abc import Sequence

from api.client import Client
from api.lane_wire import LENGTH, LaneWire, framed
from api.tensors import describe, encode
from differential.calls import Call, Failure, Output, Request, Response
from differential.memory import ROOM, SIZE, Memory
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame


class NativeApi:
    """Inference has a connection of its own, which a thread reads while requests are sent."""

    def __init__(self, socket_path: str) -> None:
        self._client = Client(LaneWire(socket_path)).open_session("differential")
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"{socket_path}.lane")
        self._numbers = itertools.count(1)
        self._calls: dict[int, Call] = {}
        self._reader = threading.Thread(target=self._read_frames, daemon=True)
        self._reader.start()

    def send(self, requests: Sequence[Request], *, stream: bool = False) -> list[Call]:
        """Sends them all without waiting. The lane keeps their order, so `stream` adds nothing."""
        calls = [Call(request) for request in requests]
        for call in calls:
            method, message = "Infer", self._message(call)
            if call.request.decoupled:
                method, message = "InferStream", pb.InferStreamRequest(request=message)
            frame = Frame(
                call=next(self._numbers), method=method, request=message.SerializeToString()
            )
            self._calls[frame.call] = call
            self._socket.sendall(framed(frame.SerializeToString()))
        return calls

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._socket.close()
        self._client.close()

    @functools.cached_property
    def _lease(self):
        return self._client.lease(SIZE)

    @functools.cached_property
    def _memory(self) -> Memory:
        return Memory(self._lease.memory)

    def _message(self, call: Call) -> pb.InferRequest:
        request = call.request
        inputs, outputs = [], list(request.outputs)
        for name, array in request.inputs.items():
            data = encode(array)
            if request.shared_memory and data:
                place = self._lease.slice(self._memory.put(data), len(data))
                inputs.append(describe(name, array, slice=place))
            else:
                inputs.append(describe(name, array, data=data))
        if request.shared_memory and not request.decoupled:
            outputs = [self._lease.room(name, self._memory.reserve(), ROOM) for name in outputs]
        fields = {"version": request.version, "id": request.id}
        if request.sequence:
            key = "text_id" if isinstance(request.sequence, str) else "id"
            fields |= {
                "sequence": {key: request.sequence},
                "sequence_start": request.start,
                "sequence_end": request.end,
            }
        return self._client.request(request.model, inputs, outputs, request.parameters, **fields)

    def _read_frames(self) -> None:
        with self._socket.makefile("rb") as reader, contextlib.suppress(ConnectionError):
            while header := reader.read(LENGTH.size):
                (length,) = LENGTH.unpack(header)
                if len(data := reader.read(length)) == length:
                    self._on_frame(Frame.FromString(data))

    def _on_frame(self, frame: Frame) -> None:
        call = self._calls[frame.call]
        if frame.HasField("error"):
            reason = pb.Reason.Name(frame.error.reason).removeprefix("REASON_")
            call.finish(Failure(frame.error.upstream_message or frame.error.message, reason))
        elif frame.end:
            call.finish()
        elif call.request.decoupled:
            call.answers.append(self._read(pb.InferStreamResponse.FromString(frame.reply).response))
        else:
            call.finish(self._read(pb.InferResponse.FromString(frame.reply)))

    def _read(self, response: pb.InferResponse) -> Response:
        outputs = {}
        for tensor in response.outputs:
            data = tensor.data
            if tensor.HasField("slice"):
                data = self._memory.get(tensor.slice.offset, tensor.slice.byte_size)
            datatype = pb.DataType.Name(tensor.datatype).removeprefix("DATA_TYPE_")
            outputs[tensor.name] = Output(datatype, tuple(tensor.shape), data)
        parameters = {
            name: getattr(value, value.WhichOneof("value"))
            for name, value in response.parameters.items()
        }
        return Response(response.model, response.version, response.id, outputs, parameters)
