"""What the calls of tritonclient.grpc have in common: their messages, their route and errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from tensorlease._deadline import deadline_after
from tensorlease._session import Session
from tensorlease.accel import _daemon, _relay, _routing
from tensorlease.accel._routing import HandMade
from tensorlease.accel._snapshot import Content
from tensorlease.v1 import relay_pb2 as relay
from tensorlease.v1.lane_pb2 import Frame

_REGION = "shared_memory_region"
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class RpcFailed(grpc.RpcError):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(code, details)
        self._code = code
        self._details = details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def debug_error_string(self) -> str:
        return f"{self._code.name}:{self._details}"


def timed_out() -> RpcFailed:
    return RpcFailed(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")


def as_rpc_error(failed: _relay.Failed) -> RpcFailed:
    if failed.code == _relay.DEADLINE_EXCEEDED:
        return timed_out()
    return RpcFailed(_CODES[failed.code], failed.text)


class Request:
    """A ModelInferRequest whose raw contents are kept apart, with one entry for each input."""

    def __init__(self, outline: Any, contents: Sequence[Content | None]) -> None:
        self.outline = outline
        self.contents = contents
        self.parameters = outline.parameters
        """tritonclient adds to these after it has built the request."""

    def __str__(self) -> str:
        return str(whole(self))


class Response:
    """What `InferResult` reads of a ModelInferResponse, with large outputs still in their lease."""

    def __init__(self, outline: Any, viewed: dict[int, _relay.LeasedOutput]) -> None:
        self._outline = outline
        self.outputs = outline.outputs
        self.raw_output_contents = [
            viewed[index].view() if index in viewed else content
            for index, content in enumerate(outline.raw_output_contents)
        ]

    @functools.cached_property
    def message(self) -> Any:
        self._outline.raw_output_contents[:] = map(bytes, self.raw_output_contents)
        return self._outline

    def __getattr__(self, name: str) -> Any:
        return getattr(self.message, name)

    def __reduce__(self) -> Any:
        return self.message.__reduce__()


def whole(request: Any) -> Any:
    """The request as tritonclient would have built it, but for the names of stranded regions."""
    stranded = _routing.stranded_regions()
    if not isinstance(request, Request):
        if not stranded:
            return request
        request = _taken_apart(request)
    message = service_pb2.ModelInferRequest()
    message.CopyFrom(request.outline)
    message.raw_input_contents.extend(bytes(each) for each in request.contents if each is not None)
    for region in _regions_in(message) if stranded else ():
        if region.string_param in stranded:  # Triton then refuses it, in this kind of call's way.
            region.string_param += f", {_routing.STRANDED}"
    return message


def _regions_in(message: Any) -> list[Any]:
    tensors = (*message.inputs, *message.outputs)
    return [each.parameters[_REGION] for each in tensors if _REGION in each.parameters]


def response_to(request: Any, reply: _relay.Reply) -> Any:
    """A caller that built the request itself reads the response itself, so it gets a real one."""
    message = service_pb2.ModelInferResponse.FromString(reply.message.SerializeToString())
    if not reply.viewed:
        return message
    response = Response(message, reply.viewed)
    return response if isinstance(request, Request) else response.message


def _taken_apart(message: Any) -> Request:
    fields = {field.name: value for field, value in message.ListFields()}
    raw = iter(fields.pop("raw_input_contents", ()))
    contents = [None if _REGION in each.parameters else next(raw, None) for each in message.inputs]
    return Request(service_pb2.ModelInferRequest(**fields), contents)


class Route(_routing.Route):
    """For a blocking client. `options` are those of grpc's own call."""

    def __init__(self, stub: Any, options: dict[str, Any]) -> None:
        self.original = stub.original
        self.server = stub.server
        self.deadline = deadline_after(options.get("timeout"))
        self._model = ""
        self._options = options
        self._metadata = tuple(options.get("metadata") or ())
        self.headers = dict(self._metadata)

    def options(self) -> dict[str, Any]:
        """Those for a direct call, with the time that is left."""
        return self._options | {"timeout": self.deadline.seconds_left()}

    async def finish(self, call: Any) -> Any:
        """The response to a call that has been made on the original stub."""
        return call

    async def list_regions(self) -> Mapping[str, tuple[str, int]]:
        request = service_pb2.SystemSharedMemoryStatusRequest()
        regions = (await self._call("SystemSharedMemoryStatus", request)).regions
        return {name: (region.key, region.offset) for name, region in regions.items()}

    async def register(self, call: relay.RegionCall) -> None:
        request = getattr(service_pb2, f"{call.method}Request").FromString(call.request)
        await self._call(call.method, request)

    def _has_plain_headers(self) -> bool:
        is_plain = all(
            isinstance(name, str) and isinstance(value, str) and name == name.lower()
            for name, value in self._metadata
        )
        has_repeats = len(self.headers) < len(self._metadata)
        return is_plain and not has_repeats and not self._options.get("credentials")

    async def prepare(self, request: Any, stream: int = 0) -> _relay.Inference | None:
        """Returns nothing if the request is to go directly."""
        parts = request if isinstance(request, Request) else _taken_apart(request)
        outline = parts.outline
        regions = [region.string_param for region in _regions_in(outline)]
        uses = HandMade(regions, "sequence_id" in outline.parameters)
        self._model = outline.model_name
        byte_size = sum(len(each) for each in parts.contents if each is not None)
        if not (uses or stream) and self.server.gains_nothing(self._model, byte_size):
            return None
        if not self._has_plain_headers():
            await _routing.go_directly(self, uses, "the daemon cannot pass on its headers")
            return None
        relayed = relay.RelayRequest(stream=stream)
        relayed.infer.SetInParent()
        relayed.infer.MergeFromString(outline.SerializeToString())
        return await _relay.prepare(self, relayed, parts.contents, uses)

    async def infer(self, request: Any) -> Any:
        try:
            if (inference := await self.prepare(request)) and (reply := await inference.run()):
                return response_to(request, reply)
        except _relay.Failed as failed:
            raise as_rpc_error(failed) from None
        response = await self.finish(self.original.ModelInfer(whole(request), **self.options()))
        self._note(response)
        return response

    def start_directly(self, request: Any) -> Any:
        """Returns grpc's own future."""

        def note(done: Any) -> None:
            if not done.cancelled() and done.exception() is None:
                self._note(done.result())

        future = self.original.ModelInfer.future(whole(request), **self.options())
        future.add_done_callback(note)
        return future

    def _note(self, response: Any) -> None:
        # The message's own size takes a copy of it to find.
        elements = sum(math.prod(output.shape) for output in response.outputs)
        is_large = elements >= _daemon.LEAST_LEASED_BYTES
        self.server.note_reply(self._model, elements if is_large else response.ByteSize())

    async def call_about_regions(self, method: str, request: Any) -> Any:
        call = relay.RegionCall(method=method, request=request.SerializeToString())
        try:
            if (response := await _relay.call_about_regions(self, call)) is not None:
                return getattr(service_pb2, f"{method}Response").FromString(response)
        except _relay.Failed as failed:
            raise as_rpc_error(failed) from None
        return await self.finish(getattr(self.original, method)(request, **self.options()))

    async def _call(self, method: str, request: Any) -> Any:
        timeout = min(self.deadline, deadline_after(_daemon.ANSWER_SECONDS)).seconds_left()
        call = getattr(self.original, method)
        return await self.finish(call(request, metadata=self._metadata, timeout=timeout))


class AioRoute(Route):
    async def finish(self, call: Any) -> Any:
        return await call

    async def ask(self, session: Session, request: bytes) -> Frame:
        return await _relay.ask_from_asyncio(session, request, self)
