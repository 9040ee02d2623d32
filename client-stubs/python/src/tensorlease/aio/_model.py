"""Models, sequences and streams for asyncio."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import tensorlease
from tensorlease import ModelInfo, Result
from tensorlease._options import INFER_KEYS, InferOptions, LayoutOptions, check_keys
from tensorlease._stream import NEXT_RESPONSE
from tensorlease._waiting import deadline_after, seconds_left
from tensorlease.aio import _bridge
from tensorlease.aio._leases import ModelLease, Ring

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Stream(AsyncIterator[Result]):
    """The request is sent when the first response is asked for."""

    def __init__(self, opening: Callable[[], Awaitable[tensorlease.Stream]]) -> None:
        self._opening = opening
        self._opened: asyncio.Future[tensorlease.Stream] | None = None
        self._is_closed = False

    async def __anext__(self) -> Result:
        if self._is_closed:
            raise StopAsyncIteration
        if self._opened is None:
            self._opened = asyncio.ensure_future(self._opening())
        # Shielded, or giving up on the first response could send the request twice.
        stream = await asyncio.shield(self._opened)
        if stream._may_have_more():
            event = await _bridge.take(stream._events, None, NEXT_RESPONSE)
            if (result := stream._accept(event)) is not None:
                return result
        raise StopAsyncIteration

    def close(self) -> None:
        self._is_closed = True
        if self._opened is not None:
            self._opened.add_done_callback(_close_opened)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class Sequence:
    """Steps run in the order in which their coroutines start."""

    def __init__(self, blocking: tensorlease.Sequence) -> None:
        self._blocking = blocking
        self._order = asyncio.Lock()

    async def infer(
        self,
        inputs: Mapping[str, Any] | ModelLease,
        *,
        end: bool = False,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Result:
        deadline = deadline_after(timeout)
        step = inputs._blocking if isinstance(inputs, ModelLease) else inputs
        submit = functools.partial(self._blocking.submit, step, end=end, **options)
        async with self._order:
            if isinstance(inputs, ModelLease):
                await inputs.settle(seconds_left(deadline))
            future = await _bridge.send(lambda: submit(timeout=seconds_left(deadline)))
        return await _bridge.wait(future)

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        end: bool = False,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Stream:
        start = functools.partial(self._blocking.stream, inputs, end=end, **options)

        async def opening() -> tensorlease.Stream:
            async with self._order:
                return await _bridge.call(lambda: start(timeout=timeout))

        return Stream(opening)

    async def end(self, timeout: float | None = None) -> None:
        async with self._order:
            await _bridge.call(lambda: self._blocking.end(timeout))

    async def close(self) -> None:
        async with self._order:
            await _bridge.call(self._blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if exception[0] is None:
            await self.close()
        else:
            self._blocking.__exit__(*exception)


class Model:
    def __init__(self, blocking: tensorlease.Model) -> None:
        self._blocking = blocking
        self.name = blocking.name
        self.version = blocking.version

    async def describe(self, *, timeout: float | None = None) -> ModelInfo:
        return await asyncio.to_thread(self._blocking.describe, timeout=timeout)

    async def config(self, *, timeout: float | None = None) -> dict[str, Any]:
        return await asyncio.to_thread(self._blocking.config, timeout=timeout)

    async def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Result:
        check_keys(options, INFER_KEYS)
        target, deadline = self._blocking._target, deadline_after(timeout)

        def submit(info: ModelInfo) -> Future[Result]:
            request = target.stage(info, inputs, options, deadline)
            return request.submit(request.finish(options), deadline)

        # An outage must not put every task in the queue for the executor's few threads.
        if back := await _bridge.call(lambda: target.watch_daemon(deadline)):
            await _bridge.wait(back)
        used = await _bridge.call(lambda: target.info(deadline))
        try:
            return await _bridge.wait(await _bridge.send(lambda: submit(used)))
        except tensorlease.Error as error:
            fresh = await _bridge.call(
                functools.partial(target.info_for_retry, error, used, deadline)
            )
            if fresh is None:
                raise
        return await _bridge.wait(await _bridge.send(lambda: submit(fresh)))

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Stream:
        start = functools.partial(self._blocking.stream, inputs, timeout=timeout, **options)
        return Stream(lambda: _bridge.call(start))

    def lease(
        self,
        *,
        wait: float | None = None,
        timeout: float | None = None,
        **options: Unpack[LayoutOptions],
    ) -> _bridge.Opening[ModelLease]:
        async def leasing() -> ModelLease:
            lease = functools.partial(self._blocking.lease, wait=wait, timeout=timeout, **options)
            return ModelLease(await _bridge.call(lease))

        return _bridge.Opening(leasing)

    def ring(
        self,
        size: int,
        *,
        wait: float | None = None,
        timeout: float | None = None,
        **options: Unpack[LayoutOptions],
    ) -> _bridge.Opening[Ring]:
        async def leasing() -> Ring:
            ring = functools.partial(
                self._blocking.ring, size, wait=wait, timeout=timeout, **options
            )
            return Ring(await _bridge.call(ring))

        return _bridge.Opening(leasing)

    def sequence(
        self, id: int | str | None = None, *, shared: bool = False, start: bool = True
    ) -> Sequence:
        return Sequence(self._blocking.sequence(id, shared=shared, start=start))


def _close_opened(opened: asyncio.Future[tensorlease.Stream]) -> None:
    if not opened.cancelled() and opened.exception() is None:
        opened.result().close()
