"""Leases and rings for asyncio.

`io[name]` cannot be awaited. So in the few cases where the blocking client waits before it touches
memory, these classes raise SLICE_BUSY.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import tensorlease
from tensorlease._deadline import NEVER, Deadline, deadline_after
from tensorlease._device_array import is_on_gpu
from tensorlease._lease_cache import WaitLimit
from tensorlease._options import RequestOptions
from tensorlease._pending import SETTLING
from tensorlease._region import Hold
from tensorlease._request import Request
from tensorlease._ring import FREE_SLOT
from tensorlease._session import Session
from tensorlease.aio import _bridge

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")


async def lease_on_thread(take: Callable[[], T], limit: WaitLimit) -> T:
    if limit.for_room is NEVER:
        return await _bridge.on_shared_thread(take, limit.deadline)
    return await _bridge.on_thread(take)


async def settle(
    session: Session, holds: tuple[Hold, ...], deadline: Deadline, *, abandoned_only: bool = False
) -> None:
    """After this, `session.settle` does not wait. Other tasks may send more while we do."""
    while any(hold.region.pins for hold in holds):
        if (watch := session.pending.watch(holds, abandoned_only=abandoned_only)).done():
            return
        await _bridge.wait(watch, deadline, SETTLING)


def has_gpu_input(inputs: object) -> bool:
    return isinstance(inputs, Mapping) and any(map(is_on_gpu, inputs.values()))


class _Releasable:
    _blocking: tensorlease.Lease | tensorlease.ModelLease | tensorlease.Ring

    def release(self) -> None:
        self._blocking.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.release()


class _Settleable(_Releasable):
    _blocking: tensorlease.Lease | tensorlease.ModelLease

    async def settle(self, timeout: float | None = None) -> None:
        session = self._blocking._session
        watch = session.pending.watch(session.check_holds(self._blocking._holds))
        await _bridge.wait(watch, deadline_after(timeout), SETTLING)


class Lease(_Settleable, tensorlease.LeaseInfo):
    _blocking: tensorlease.Lease

    def __init__(self, blocking: tensorlease.Lease) -> None:
        super().__init__(blocking._writable().region, blocking.byte_size)
        blocking._may_wait = False
        self._blocking = blocking

    array = _bridge.forwarded(tensorlease.Lease.array)
    handle = _bridge.forwarded(tensorlease.Lease.handle)
    write = _bridge.forwarded(tensorlease.Lease.write)
    read = _bridge.forwarded(tensorlease.Lease.read)


class ModelLease(_Settleable):
    _blocking: tensorlease.ModelLease

    def __init__(self, blocking: tensorlease.ModelLease) -> None:
        blocking._may_wait = False
        self._blocking = blocking

    @property
    def leases(self) -> list[tensorlease.LeaseInfo]:
        return self._blocking.leases

    __getitem__ = _bridge.forwarded(tensorlease.ModelLease.__getitem__)
    __setitem__ = _bridge.forwarded(tensorlease.ModelLease.__setitem__)
    __delitem__ = _bridge.forwarded(tensorlease.ModelLease.__delitem__)
    reshape = _bridge.forwarded(tensorlease.ModelLease.reshape)
    handle = _bridge.forwarded(tensorlease.ModelLease.handle)

    async def infer(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> tensorlease.Result:
        deadline = deadline_after(timeout)
        try:
            future = (await self._prepare(inputs, options, deadline)).submit(deadline)
            return await _bridge.wait(future)
        except BaseException:
            self._blocking._shield_abandoned_request()
            raise

    async def _prepare(
        self, inputs: Mapping[str, Any] | None, options: RequestOptions, deadline: Deadline
    ) -> Request:
        lease, holds = self._blocking, await self._settled(deadline)
        if lease._gpus or has_gpu_input(inputs):
            read = functools.partial(lease._read, inputs, options)
            tensors = await _bridge.on_shared_thread(read, deadline)
            holds = await self._settled(deadline)
        else:
            tensors = lease._read(inputs, options)
        return lease._request_with(tensors, options, holds)

    async def _settled(self, deadline: Deadline) -> tuple[Hold, ...]:
        session = self._blocking._session
        await settle(session, session.check_holds(self._blocking._holds), deadline)
        return self._blocking._settled(deadline)


class Ring(_Releasable):
    _blocking: tensorlease.Ring

    def __init__(self, blocking: tensorlease.Ring) -> None:
        blocking._may_wait = False
        self._blocking = blocking

    def __len__(self) -> int:
        return len(self._blocking)

    def acquire(self, timeout: float | None = None) -> _bridge.Opening[ModelLease]:
        async def acquiring() -> ModelLease:
            ring, deadline = self._blocking, deadline_after(timeout)
            ring._check()
            ticket = await _bridge.take(ring._free, deadline, FREE_SLOT)
            hand_out = functools.partial(ring._hand_out, ticket, deadline)
            if ring._is_ready_at_once(ticket.slot):
                return ModelLease(hand_out())
            return ModelLease(await _bridge.on_thread(hand_out, tensorlease.ModelLease.release))

        return _bridge.Opening(acquiring)
