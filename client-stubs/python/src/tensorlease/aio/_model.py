"""Models for asyncio."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tensorlease
from tensorlease import ModelInfo, Result
from tensorlease._future import Future
from tensorlease._options import INFER_KEYS, InferOptions, LayoutOptions, check_keys
from tensorlease._waiting import deadline_after, seconds_left
from tensorlease.aio import _bridge
from tensorlease.aio._leases import ModelLease, Ring, take_memory
from tensorlease.aio._sequence import Sequence
from tensorlease.aio._stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Model:
    def __init__(self, blocking: tensorlease.Model) -> None:
        self._blocking = blocking
        self.name = blocking.name
        self.version = blocking.version

    async def describe(self, *, timeout: float | None = None) -> ModelInfo:
        return await _bridge.on_thread(lambda: self._blocking.describe(timeout=timeout))

    async def config(self, *, timeout: float | None = None) -> dict[str, Any]:
        return await _bridge.on_thread(lambda: self._blocking.config(timeout=timeout))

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

        # An outage must not put every task in the queue for our few threads.
        if back := await _bridge.call(lambda: target.watch_daemon(deadline), deadline):
            await _bridge.wait(back)
        used = await _bridge.call(lambda: target.info(deadline), deadline)
        try:
            return await _bridge.send(lambda: submit(used), deadline)
        except tensorlease.Error as error:
            fresh = await _bridge.call(
                functools.partial(target.info_for_retry, error, used, deadline), deadline
            )
            if fresh is None:
                raise
        return await _bridge.send(lambda: submit(fresh), deadline)

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Stream:
        start = functools.partial(self._blocking.stream, inputs, **options)

        async def opening() -> tensorlease.Stream:
            deadline = deadline_after(timeout)
            return await _bridge.call(
                lambda: start(timeout=seconds_left(deadline)), deadline, tensorlease.Stream.close
            )

        return Stream(opening)

    def lease(
        self,
        *,
        wait: float | None = None,
        timeout: float | None = None,
        **options: Unpack[LayoutOptions],
    ) -> _bridge.Opening[ModelLease]:
        async def leasing() -> ModelLease:
            lease = functools.partial(self._blocking.lease, wait=wait, **options)
            return ModelLease(await take_memory(lease, timeout, wait))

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
            ring = functools.partial(self._blocking.ring, size, wait=wait, **options)
            return Ring(await take_memory(ring, timeout, wait))

        return _bridge.Opening(leasing)

    def sequence(
        self, id: int | str | None = None, *, shared: bool = False, start: bool = True
    ) -> Sequence:
        return Sequence(self._blocking.sequence(id, shared=shared, start=start))
