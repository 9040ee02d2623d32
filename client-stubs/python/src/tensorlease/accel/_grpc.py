"""The patches of tritonclient.grpc and tritonclient.grpc.aio.

The library still checks each call and builds its request. Our stub takes that from it, and gives
back what grpc would have.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

from tensorlease.accel import _routing, _snapshot
from tensorlease.accel._grpc_calls import AioRoute, Request, Response, Route, whole
from tensorlease.accel._grpc_future import CallbackThread, InferFuture
from tensorlease.accel._grpc_stream import AioStream, BlockingStream
from tensorlease.accel._routing import run_now
from tensorlease.accel._stubs import Stub, patch_client

_CONTENT = "_get_content", "_raw_content"
_REGION_METHODS = [
    f"{kind}SharedMemory{action}"
    for kind in ("System", "Cuda")
    for action in ("Register", "Unregister", "Status")
]


class _GrpcStub(Stub):
    def __init__(self, original: Any, arguments: Mapping[str, Any]) -> None:
        super().__init__(original, arguments, "grpc")

    def __getattr__(self, name: str) -> Any:
        if name in _REGION_METHODS:
            return functools.partial(self.call_about_regions, name)
        return super().__getattr__(name)


class _ModelInfer(NamedTuple):
    stub: _BlockingStub

    def __call__(self, request: Any, timeout: float | None = None, **options: Any) -> Any:
        return run_now(Route(self.stub, options | {"timeout": timeout}).infer(request))

    def future(self, request: Any, timeout: float | None = None, **options: Any) -> Any:
        route = Route(self.stub, options | {"timeout": timeout})
        if (inference := run_now(route.prepare(request))) is None:
            return route.start_directly(request)
        return InferFuture(route, request, inference, self.stub.callback_thread())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stub.original.ModelInfer, name)


class _BlockingStub(_GrpcStub):
    _callback_thread: CallbackThread | None = None

    def callback_thread(self) -> CallbackThread:
        if self._callback_thread is None or self._callback_thread.pid != os.getpid():
            self._callback_thread = CallbackThread()
        return self._callback_thread

    def call_about_regions(self, method: str, request: Any, **options: Any) -> Any:
        return run_now(Route(self, options).call_about_regions(method, request))

    @property
    def ModelInfer(self) -> _ModelInfer:  # noqa: N802
        return _ModelInfer(self)

    def ModelStreamInfer(self, request_iterator: Any, **options: Any) -> Any:  # noqa: N802
        route = Route(self, options)
        if run_now(_routing.choose(route, _routing.ANYTHING)) is not None:
            return BlockingStream(route, request_iterator)
        return self.original.ModelStreamInfer(map(whole, request_iterator), **options)


class _AioStub(_GrpcStub):
    def call_about_regions(self, method: str, request: Any, **options: Any) -> Any:
        return AioRoute(self, options).call_about_regions(method, request)

    def ModelInfer(self, request: Any, **options: Any) -> Any:  # noqa: N802
        return AioRoute(self, options).infer(request)

    def ModelStreamInfer(self, request_iterator: Any, **options: Any) -> Any:  # noqa: N802
        if hasattr(request_iterator, "__aiter__"):
            return AioStream(AioRoute(self, options), request_iterator)
        return self.original.ModelStreamInfer(request_iterator, **options)


def patch_blocking(module: ModuleType) -> None:
    client, result = module.InferenceServerClient, module.InferResult
    get_response = result.get_response

    @functools.wraps(get_response)
    def get_whole_response(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._result, Response):
            self._result = self._result.message
        return get_response(self, *args, **kwargs)

    result.get_response = get_whole_response
    patch_client(client, "_client_stub", _BlockingStub)
    _keep_contents_apart(sys.modules[client.__module__])
    _snapshot.patch_input(module.InferInput, *_CONTENT)


def patch_aio(module: ModuleType) -> None:
    patch_client(module.InferenceServerClient, "_client_stub", _AioStub)
    _keep_contents_apart(module)


def _keep_contents_apart(module: Any) -> None:
    """Has the module's client hand the stub a `Request`."""
    build = module._get_inference_request

    @functools.wraps(build)
    def build_request(*, inputs: Any, **fields: Any) -> Request:
        inputs = list(inputs)
        outline = build(inputs=[_snapshot.Outline(tensor) for tensor in inputs], **fields)
        return Request(outline, [_snapshot.content_of(tensor, *_CONTENT) for tensor in inputs])

    module._get_inference_request = build_request
