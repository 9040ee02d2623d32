"""The patches of tritonclient.http and tritonclient.http.aio.

The library still checks each call, and builds and parses its JSON. Our stub takes the finished
request from it, and gives back what its HTTP library would have.
"""

from __future__ import annotations

import abc
import asyncio
import contextlib
import functools
import inspect
import json
import re
import sys
import zlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import gevent
import geventhttpclient.response
import rapidjson

from tensorlease._deadline import deadline_after
from tensorlease._session import Session
from tensorlease.accel import _daemon, _relay, _routing, _snapshot
from tensorlease.accel import _http_messages as messages
from tensorlease.accel._http_messages import Response, Untranslatable
from tensorlease.accel._routing import run_now
from tensorlease.accel._snapshot import Content
from tensorlease.accel._stubs import Stub, patch_client
from tensorlease.v1 import relay_pb2 as relay
from tensorlease.v1.lane_pb2 import Frame

_CONTENT = "_get_binary_data", "_raw_data"
_PATHS = re.compile(
    r"/v2/(?:models/(?P<model>[^/?]+)(?:/versions/(?P<version>\d+))?/infer"
    r"|(?P<kind>system|cuda)sharedmemory(?:/region/(?P<region>[^/?]+))?"
    r"/(?P<action>register|unregister|status))(?P<query>\?.*)?$"
)
_JSON = json.JSONDecoder()
_REGIONS = "/v2/systemsharedmemory/status"
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_NEEDS_HTTP = "the request has HTTP headers, and the daemon would send it over gRPC"
"""The daemon's words."""
_OF_THE_CONNECTION = (messages.HEADER_LENGTH.lower(), "accept-encoding")


class _Path(NamedTuple):
    """Of a call that the daemon could relay. The parts that it lacks are empty."""

    model: str
    version: str
    kind: str
    region: str
    action: str
    query: str


@functools.lru_cache(256)
def _parse(url: str) -> _Path | None:
    found = _PATHS.search(url)
    return None if found is None else _Path(*map(unquote, found.groups("")))


class _Inputs(list[Any]):
    """The inputs of a request that is bound for our stub, and too large to be joined."""


class _Body(NamedTuple):
    """An inference request whose parts have not been joined."""

    text: bytes
    contents: list[Content | None]

    def join(self) -> bytes:
        parts = (each for each in self.contents if each is not None)
        views: list[Any] = [
            each.view() if isinstance(each, _snapshot.Snapshot) else each for each in parts
        ]
        return b"".join([self.text, *views])


def _joined(body: Any) -> Any:
    return body.join() if isinstance(body, _Body) else body


def _is_json(body: Any) -> bool:
    return isinstance(body, bytes) and body.startswith(b"{")


def _gains_nothing(server: _routing.Server, path: _Path, body: Any) -> bool:
    """It parses nothing, since any cost here would make a small request slower than it was."""
    return (
        _is_json(body)
        and b"shared_memory_region" not in body
        and b"sequence_id" not in body
        and server.gains_nothing(path.model, len(body))
    )


def _taken_apart(body: _Body | bytes) -> tuple[dict[str, Any], list[Content | None]]:
    """The request's JSON, and the contents of each of its inputs."""
    if isinstance(body, _Body):
        return rapidjson.loads(body.text), body.contents
    # tritonclient writes its JSON in ASCII, so characters count as bytes.
    asked, end = _JSON.raw_decode(body.decode("latin-1"))
    contents: list[Content | None] = []
    for tensor in asked["inputs"]:
        byte_size = tensor.get("parameters", {}).get("binary_data_size")
        contents.append(None if byte_size is None else body[end : (end := end + byte_size)])
    return asked, contents


class _Route(_routing.Route):
    is_http = True
    has_writable_outputs: bool

    def __init__(self, stub: Any, headers: Mapping[Any, Any] | None) -> None:
        self.stub = stub
        self.server = stub.server
        self.deadline = deadline_after(stub.timeout_seconds())
        self._json_bytes = int((headers or {}).get(messages.HEADER_LENGTH, 0))
        self.headers = {
            str(name): str(value)
            for name, value in (headers or {}).items()
            if str(name).lower() not in _OF_THE_CONNECTION
        }

    @abc.abstractmethod
    async def fetch(self, path: str, body: str | None = None) -> bytes:
        """Asks the server itself."""

    @abc.abstractmethod
    def timed_out(self) -> Exception: ...

    async def list_regions(self) -> Mapping[str, tuple[str, int]]:
        regions = rapidjson.loads(await self.fetch(_REGIONS))
        return {region["name"]: (region["key"], region["offset"]) for region in regions}

    async def register(self, call: relay.RegionCall) -> None:
        kind, name, body = messages.registration_over_http(call)
        if error := await self.fetch(f"/v2/{kind}sharedmemory/region/{quote(name)}/register", body):
            raise ValueError(error)

    async def relay(self, path: _Path, body: Any) -> Response | None:
        """Returns nothing if the call is to go directly."""
        try:
            if path.kind:
                return await self._relay_region_call(path, body)
            return await self._relay_inference(path, body)
        except _relay.Failed as failed:
            if failed.code == _relay.DEADLINE_EXCEEDED:
                raise self.timed_out() from None
            return messages.error_response(failed)

    async def _relay_region_call(self, path: _Path, body: Any) -> Response | None:
        try:
            call = messages.translate_region_call(path.kind, path.region, path.action, body)
        except Untranslatable as error:
            await self._go_directly(_routing.ANYTHING, str(error))
            return None
        response = await _relay.call_about_regions(self, call)
        return None if response is None else messages.region_response(call, response)

    async def _relay_inference(self, path: _Path, body: Any) -> Response | None:
        is_compressed = not isinstance(body, _Body) and not _is_json(body)
        if is_compressed:
            try:
                body = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(body, self._json_bytes)
            except (TypeError, zlib.error):  # It is not of tritonclient's making.
                await self._go_directly(_routing.ANYTHING, "its body is not understood")
                return None
        asked, contents = _taken_apart(body)
        uses = messages.hand_made_in(asked)
        kind = path.model, not asked.get("parameters", {}).keys() <= {"binary_data_output"}
        try:
            if is_compressed:
                raise Untranslatable("its body is compressed")
            if path.query:
                raise Untranslatable("it has query parameters, which are meant for a proxy")
            if self.headers and kind in self.server.refused_headers:
                raise Untranslatable(_NEEDS_HTTP)
            request = messages.translate_inference(asked, path.model, path.version)
        except Untranslatable as error:
            await self._go_directly(uses, str(error))
        else:
            if inference := await _relay.prepare(self, request, contents, uses):
                if reply := await inference.run():
                    is_writable = self.has_writable_outputs
                    return messages.inference_response(reply, asked, is_writable=is_writable)
                if _NEEDS_HTTP in inference.refusal:
                    self.server.refused_headers.add(kind)
        return messages.refusal_of_stranded(uses)

    async def _go_directly(self, uses: _routing.HandMade, why: str) -> None:
        if await _routing.choose(self, uses) is not None:
            await _routing.go_directly(self, uses, why)


class _BlockingRoute(_Route):
    # Older releases of geventhttpclient read into a bytearray, which makes the arrays writable.
    has_writable_outputs = isinstance(
        getattr(geventhttpclient.response, "copy", bytearray)(bytearray()), bytearray
    )

    async def fetch(self, path: str, body: str | None = None) -> bytes:
        method = "GET" if body is None else "POST"
        return bytes(self.stub.original.request(method, path, body or b"", self.headers).read())

    def timed_out(self) -> Exception:
        return TimeoutError("timed out")

    async def ask(self, session: Session, request: bytes) -> Frame:
        # This is the client's `concurrency`, which may be all that orders its requests.
        with self.stub.original._connection_pool._semaphore:
            self.deadline = deadline_after(self.stub.timeout_seconds())
            if gevent.getcurrent().parent is None:
                return await super().ask(session, request)
            return self._ask_from_greenlet(session, request)

    def _ask_from_greenlet(self, session: Session, request: bytes) -> Frame:
        hub, frames = gevent.get_hub(), []
        with contextlib.closing(hub.loop.async_()) as watcher:
            waiter = gevent.hub.Waiter(hub)
            watcher.start(waiter.switch, None)
            is_open = [True]

            def wake(frame: Frame) -> None:
                frames.append(frame)
                if is_open:
                    watcher.send()

            number = _relay.start(session, request, self.deadline, self.model, wake)
            try:
                waiter.get()
            except BaseException:
                session.connection.cancel(number)
                raise
            finally:
                is_open.clear()
        return frames[0]


class _BlockingStub(Stub):
    def __init__(self, original: Any, arguments: Mapping[str, Any]) -> None:
        super().__init__(original, arguments, "http")

    def timeout_seconds(self) -> float | None:
        seconds: float | None = self.original._connection_pool.network_timeout
        return seconds

    def get(self, request_uri: str, **options: Any) -> Any:
        if path := _parse(request_uri):
            route = _BlockingRoute(self, options.get("headers"))
            if response := run_now(route.relay(path, None)):
                return response
        return self.original.get(request_uri, **options)

    def post(self, request_uri: str, body: Any = "", **options: Any) -> Any:
        path = _parse(request_uri)
        if path and not _gains_nothing(self.server, path, body):
            route = _BlockingRoute(self, options.get("headers"))
            if response := run_now(route.relay(path, body)):
                return response
        direct = self.original.post(request_uri, _joined(body), **options)
        if path and path.model and direct.status_code == 200:
            self.server.note_reply(path.model, direct.content_length)
        return direct


class _AioRoute(_Route):
    has_writable_outputs = False

    async def fetch(self, path: str, body: str | None = None) -> bytes:
        method, url = "GET" if body is None else "POST", self.stub.origin + path
        async with self.stub.original.request(method, url, data=body, headers=self.headers) as got:
            return bytes(await got.read())

    def timed_out(self) -> Exception:
        return asyncio.TimeoutError()

    async def ask(self, session: Session, request: bytes) -> Frame:
        async with self.stub.connections:
            return await _relay.ask_from_asyncio(session, request, self)


class _AioStub(Stub):
    def __init__(self, original: Any, arguments: Mapping[str, Any]) -> None:
        super().__init__(original, arguments, "http")
        scheme = "https://" if arguments.get("ssl") else "http://"
        self.origin = scheme + str(arguments.get("url")).rstrip("/")
        self.connections = asyncio.Semaphore(arguments.get("conn_limit", 100) or sys.maxsize)

    def timeout_seconds(self) -> float | None:
        return self.original.timeout.total or None

    def get(self, url: Any, **options: Any) -> Any:
        return self._request(self.original.get, url, options)

    def post(self, url: Any, **options: Any) -> Any:
        return self._request(self.original.post, url, options)

    def _request(self, directly: Any, url: Any, options: dict[str, Any]) -> Any:
        async def choose(path: _Path, body: Any) -> Any:
            if not _gains_nothing(self.server, path, body):
                route = _AioRoute(self, options.get("headers"))
                if response := await route.relay(path, body):
                    return messages.AioResponse(response)
            direct = await directly(url, **options | {"data": _joined(body)})
            if path.model and direct.status == 200:
                self.server.note_reply(path.model, direct.content_length)
            return direct

        if path := _parse(str(url)):
            return choose(path, options.get("data"))
        return directly(url, **options | {"data": _joined(options.get("data"))})


def patch_blocking(module: ModuleType) -> None:
    client = module.InferenceServerClient
    patch_client(client, "_client_stub", _BlockingStub)
    _defer_joining(sys.modules[client.__module__], "infer", "async_infer")
    _snapshot.patch_input(module.InferInput, *_CONTENT)


def patch_aio(module: ModuleType) -> None:
    patch_client(module.InferenceServerClient, "_stub", _AioStub)
    _defer_joining(module, "infer")


def _defer_joining(module: Any, *methods: str) -> None:
    """Has these methods of the module's client hand the stub a `_Body`."""
    build = module._get_inference_request

    @functools.wraps(build)
    def build_body(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, _Inputs):
            return build(inputs, *args, **kwargs)
        text, _ = build([_snapshot.Outline(tensor) for tensor in inputs], *args, **kwargs)
        contents = [_snapshot.content_of(tensor, *_CONTENT) for tensor in inputs]
        return _Body(text, contents), len(text)

    module._get_inference_request = build_body
    client = module.InferenceServerClient
    for name in methods:
        setattr(client, name, _marking_inputs(getattr(client, name)))


def _is_large(tensor: Any) -> bool:
    return len(_snapshot.content_of(tensor, *_CONTENT) or b"") >= _daemon.LEAST_LEASED_BYTES


def _marking_inputs(method: Any) -> Any:
    after_inputs = list(inspect.signature(method).parameters)[3:]
    compression = "request_compression_algorithm"
    position = after_inputs.index(compression)

    def mark(client: Any, inputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (isinstance(inputs, list | tuple) and any(map(_is_large, inputs))):
            return inputs
        is_compressed = kwargs.get(compression) or any(args[position : position + 1])
        return inputs if is_compressed or client._verbose else _Inputs(inputs)

    def call(self: Any, model_name: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self, model_name, mark(self, inputs, args, kwargs), *args, **kwargs)

    async def call_aio(self: Any, model_name: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return await call(self, model_name, inputs, *args, **kwargs)

    return functools.wraps(method)(call_aio if inspect.iscoroutinefunction(method) else call)
