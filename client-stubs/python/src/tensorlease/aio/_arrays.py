"""Plain inference for asyncio: the steps of `send_arrays`, with each wait awaited."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from tensorlease._deadline import Deadline
from tensorlease._errors import Error
from tensorlease._model_handle import ModelHandle, is_cured, may_be_cured
from tensorlease._model_info import ModelInfo
from tensorlease._options import InferOptions
from tensorlease._request import Request
from tensorlease._request_builder import RequestBuilder, known_info_for
from tensorlease.aio import _bridge
from tensorlease.aio._leases import has_gpu_input, settle

T = TypeVar("T")


async def send_arrays(
    model: ModelHandle,
    inputs: Mapping[str, Any],
    options: InferOptions,
    deadline: Deadline,
    send: Callable[[Request], Awaitable[T]],
    *,
    streamed: bool = False,
) -> T:
    async def build(info: ModelInfo) -> Request:
        begin = functools.partial(RequestBuilder, model, info, inputs, options, streamed=streamed)
        on_gpu = has_gpu_input(inputs)
        builder = await _bridge.on_shared_thread(begin, deadline) if on_gpu else begin()
        if builder.take_idle_memory():
            builder.fill(deadline)
        elif builder.must_fit():
            await _bridge.on_thread(lambda: builder.fill(deadline))
        else:
            await _bridge.on_shared_thread(lambda: builder.fill(deadline), deadline)
        if builder.written:
            await settle(builder.session, builder.written, deadline, abandoned_only=True)
        return builder.finish(deadline)

    info = known_info_for(model, inputs, options) or await _describe(model, deadline)
    try:
        return await send(await build(info))
    except Error as error:  # As in `ModelHandle.with_info`.
        if not may_be_cured(error):
            raise
        if not is_cured(error, info, fresh := await _describe(model, deadline)):
            raise
    return await send(await build(fresh))


async def _describe(model: ModelHandle, deadline: Deadline) -> ModelInfo:
    """Waits without a thread, so that an outage does not exhaust the thread pool."""
    if model.client.is_inherited():
        await _bridge.on_shared_thread(lambda: model.client.session(deadline), deadline)
    return await _bridge.wait(model.describe_soon(deadline))
