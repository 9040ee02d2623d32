"""The session, for asyncio. Each call that is not inference has a thread."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec

import tensorlease
from tensorlease._options import Memory, placement_of, wait_limit_of, whole_number
from tensorlease.aio import _bridge
from tensorlease.aio._leases import Lease, lease_on_thread
from tensorlease.aio._model import Model

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")


def _for_asyncio(dial: Callable[P, tensorlease.Client]) -> Callable[P, _bridge.Opening[Client]]:
    @functools.wraps(dial, assigned=["__name__"])
    def connect(*arguments: P.args, **options: P.kwargs) -> _bridge.Opening[Client]:
        """As `tensorlease.connect`. Await it, or use it in `async with`."""

        async def connecting() -> Client:
            return Client(await _bridge.on_thread(lambda: dial(*arguments, **options)))

        return _bridge.Opening(connecting)

    return connect


connect = _for_asyncio(tensorlease.connect)


class Client:
    def __init__(self, blocking: tensorlease.Client) -> None:
        self._blocking = blocking

    @property
    def session_id(self) -> int:
        return self._blocking.session_id

    async def model(
        self, name: str, version: int | str | None = None, *, wait: float | None = None
    ) -> Model:
        find = functools.partial(self._blocking.model, name, version, wait=wait)
        return Model(await _bridge.on_thread(find))

    def lease(
        self,
        byte_size: int,
        *,
        memory: Memory = "host",
        device: int | str | None = None,
        wait: float | None = None,
        timeout: float | None = None,
    ) -> _bridge.Opening[Lease]:
        async def leasing() -> Lease:
            size, placement = whole_number("byte_size", byte_size, 1), placement_of(memory, device)
            limit = wait_limit_of(timeout, wait)
            lease = functools.partial(self._blocking._lease, size, placement, limit)
            idle = self._blocking._lease_if_idle(size, placement)
            return Lease(idle or await lease_on_thread(lease, limit))

        return _bridge.Opening(leasing)

    ready = _bridge.threaded(tensorlease.Client.ready)
    leases = _bridge.threaded(tensorlease.Client.leases)
    status = _bridge.threaded(tensorlease.Client.status)
    models = _bridge.threaded(tensorlease.Client.models)
    statistics = _bridge.threaded(tensorlease.Client.statistics)
    load_model = _bridge.threaded(tensorlease.Client.load_model)
    unload_model = _bridge.threaded(tensorlease.Client.unload_model)
    trace_settings = _bridge.threaded(tensorlease.Client.trace_settings)
    update_trace_settings = _bridge.threaded(tensorlease.Client.update_trace_settings)
    close = _bridge.threaded(tensorlease.Client.close)
    trim = _bridge.forwarded(tensorlease.Client.trim)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
