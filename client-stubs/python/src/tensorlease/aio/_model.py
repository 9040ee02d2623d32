"""Models for asyncio."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Any

import tensorlease
from tensorlease import Result
from tensorlease._deadline import deadline_after
from tensorlease._lease_plan import take_idle_memory, take_memory
from tensorlease._options import InferOptions, LayoutOptions, wait_limit_of
from tensorlease._request import Request
from tensorlease.aio import _bridge
from tensorlease.aio._arrays import send_arrays
from tensorlease.aio._leases import ModelLease, Ring, lease_on_thread
from tensorlease.aio._sequence import Sequence
from tensorlease.aio._stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Model:
    def __init__(self, blocking: tensorlease.Model) -> None:
        self._blocking = blocking
        self.name = blocking.name
        self.version = blocking.version

    describe = _bridge.threaded(tensorlease.Model.describe)
    config = _bridge.threaded(tensorlease.Model.config)

    async def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Result:
        deadline = deadline_after(timeout)

        def run(request: Request) -> Awaitable[Result]:
            return _bridge.wait(request.submit(deadline))

        return await send_arrays(self._blocking._handle, inputs, options, deadline, run)

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Stream:
        async def opening() -> tensorlease.Stream:
            model, deadline = self._blocking._handle, deadline_after(timeout)

            async def start(request: Request) -> tensorlease.Stream:
                return tensorlease.Stream(request, deadline)

            return await send_arrays(model, inputs, options, deadline, start, streamed=True)

        return Stream(opening)

    def lease(
        self,
        *,
        wait: float | None = None,
        timeout: float | None = None,
        **options: Unpack[LayoutOptions],
    ) -> _bridge.Opening[ModelLease]:
        async def leasing() -> ModelLease:
            model, limit = self._blocking._handle, wait_limit_of(timeout, wait)
            take = functools.partial(take_memory, model, options, limit)
            memory = take_idle_memory(model, options) or await lease_on_thread(take, limit)
            return ModelLease(tensorlease.ModelLease(model, memory))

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
            limit = wait_limit_of(timeout, wait)
            ring = functools.partial(tensorlease.Ring, self._blocking._handle, size, options, limit)
            return Ring(await lease_on_thread(ring, limit))

        return _bridge.Opening(leasing)

    def sequence(
        self, id: int | str | None = None, *, shared: bool = False, start: bool = True
    ) -> Sequence:
        return Sequence(self._blocking.sequence(id, shared=shared, start=start))
