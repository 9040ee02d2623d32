"""The session, for asyncio. Each call that is not inference has a thread."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import tensorlease
from tensorlease._client import (
    DEFAULT_POOL_BYTES,
    DEFAULT_POOL_IDLE,
    DEFAULT_RECONNECT_WAIT,
    TraceValue,
)
from tensorlease._options import Memory, placement_of, wait_limit_of, whole_number
from tensorlease.aio import _bridge
from tensorlease.aio._leases import Lease, lease_on_thread
from tensorlease.aio._model import Model
from tensorlease.v1 import tensorlease_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")


async def _on_thread(function: Callable[..., T], *arguments: object, **options: object) -> T:
    return await _bridge.on_thread(functools.partial(function, *arguments, **options))


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    wait: float | None = None,
    reconnect_wait: float = DEFAULT_RECONNECT_WAIT,
    pool_bytes: int = DEFAULT_POOL_BYTES,
    pool_idle: float = DEFAULT_POOL_IDLE,
) -> _bridge.Opening[Client]:
    """As `tensorlease.connect`. Await it, or use it in `async with`."""
    dial = functools.partial(
        tensorlease.connect,
        reconnect_wait=reconnect_wait,
        pool_bytes=pool_bytes,
        pool_idle=pool_idle,
    )

    async def connecting() -> Client:
        return Client(await _on_thread(dial, socket, name=name, wait=wait))

    return _bridge.Opening(connecting)


class Client:
    def __init__(self, blocking: tensorlease.Client) -> None:
        self._blocking = blocking

    @property
    def session_id(self) -> int:
        return self._blocking.session_id

    async def model(
        self, name: str, version: int | str | None = None, *, wait: float | None = None
    ) -> Model:
        return Model(await _on_thread(self._blocking.model, name, version, wait=wait))

    async def ready(
        self, model: str = "", version: int | str | None = None, *, wait: float | None = None
    ) -> bool:
        return await _on_thread(self._blocking.ready, model, version, wait=wait)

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

    async def leases(self) -> list[tensorlease.LeaseStatus]:
        return await _on_thread(self._blocking.leases)

    def trim(self) -> None:
        self._blocking.trim()

    async def status(self) -> pb.GetStatusResponse:
        return await _on_thread(self._blocking.status)

    async def models(self, *, timeout: float | None = None) -> list[tensorlease.ModelEntry]:
        return await _on_thread(self._blocking.models, timeout=timeout)

    async def statistics(
        self, model: str = "", version: int | str | None = None, *, timeout: float | None = None
    ) -> list[dict[str, Any]]:
        return await _on_thread(self._blocking.statistics, model, version, timeout=timeout)

    async def load_model(
        self,
        name: str,
        config: Mapping[str, Any] | str | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        await _on_thread(self._blocking.load_model, name, config, timeout=timeout)

    async def unload_model(
        self, name: str, *, dependents: bool = False, timeout: float | None = None
    ) -> None:
        await _on_thread(self._blocking.unload_model, name, dependents=dependents, timeout=timeout)

    async def trace_settings(
        self, model: str = "", *, timeout: float | None = None
    ) -> dict[str, list[str]]:
        return await _on_thread(self._blocking.trace_settings, model, timeout=timeout)

    async def update_trace_settings(
        self, settings: Mapping[str, TraceValue], model: str = "", *, timeout: float | None = None
    ) -> dict[str, list[str]]:
        update = self._blocking.update_trace_settings
        return await _on_thread(update, settings, model, timeout=timeout)

    async def close(self) -> None:
        await _bridge.on_thread(self._blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
