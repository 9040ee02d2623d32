"""Leases and rings for asyncio.

An index cannot be awaited. So in the few cases where the blocking client waits before it touches
memory, these raise SLICE_BUSY.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import DTypeLike

import tensorlease
from tensorlease._datatypes import BYTE, Array
from tensorlease._options import RequestOptions
from tensorlease._pins import SETTLING
from tensorlease._ring import FREE_SLOT
from tensorlease._waiting import deadline_after, may_wait_for_lease, seconds_left
from tensorlease.aio import _bridge

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")


async def take_memory(take: Callable[..., T], timeout: float | None, wait: float | None) -> T:
    deadline = deadline_after(timeout)
    return await _bridge.call(
        lambda: take(timeout=seconds_left(deadline)), deadline, may_queue=not wait
    )


class _Releasable:
    _blocking: tensorlease.Lease | tensorlease.ModelLease | tensorlease.Ring

    def release(self) -> None:
        self._blocking.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.release()


def _touch(method: Callable[..., T], *arguments: object) -> T:
    token = may_wait_for_lease.set(False)
    try:
        return method(*arguments)
    finally:
        may_wait_for_lease.reset(token)


class Lease(_Releasable, tensorlease.LeaseInfo):
    _blocking: tensorlease.Lease

    def __init__(self, blocking: tensorlease.Lease) -> None:
        super().__init__(blocking._writable().region, blocking.byte_size)
        self._blocking = blocking

    def array(
        self, dtype: DTypeLike = BYTE, shape: int | Sequence[int] | None = None, offset: int = 0
    ) -> Any:
        return _touch(self._blocking.array, dtype, shape, offset)

    def handle(
        self, dtype: DTypeLike = BYTE, shape: int | Sequence[int] | None = None, offset: int = 0
    ) -> tensorlease.Handle:
        return _touch(self._blocking.handle, dtype, shape, offset)

    def write(self, data: bytes | bytearray | memoryview | Array, offset: int = 0) -> None:
        _touch(self._blocking.write, data, offset)

    def read(self, byte_size: int | None = None, offset: int = 0) -> bytes:
        return _touch(self._blocking.read, byte_size, offset)

    async def settle(self, timeout: float | None = None) -> None:
        await _bridge.wait(self._blocking._watch(), deadline_after(timeout), SETTLING)


class ModelLease(_Releasable):
    _blocking: tensorlease.ModelLease

    def __init__(self, blocking: tensorlease.ModelLease) -> None:
        self._blocking = blocking

    @property
    def leases(self) -> list[tensorlease.LeaseInfo]:
        return self._blocking.leases

    def __getitem__(self, name: str) -> Any:
        return _touch(self._blocking.__getitem__, name)

    def __setitem__(self, name: str, value: Any) -> None:
        _touch(self._blocking.__setitem__, name, value)

    def __delitem__(self, name: str) -> None:
        del self._blocking[name]

    def reshape(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self._blocking.reshape(shapes)

    def handle(self, name: str) -> tensorlease.Handle:
        return _touch(self._blocking.handle, name)

    async def infer(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> tensorlease.Result:
        deadline = deadline_after(timeout)
        await self.settle(timeout)
        submit = functools.partial(self._blocking.submit, inputs, **options)
        try:
            return await _bridge.send(lambda: submit(timeout=seconds_left(deadline)), deadline)
        except BaseException:
            self._blocking._shield_abandoned_request()
            raise

    async def settle(self, timeout: float | None = None) -> None:
        await _bridge.wait(self._blocking._watch(), deadline_after(timeout), SETTLING)


class Ring(_Releasable):
    _blocking: tensorlease.Ring

    def __init__(self, blocking: tensorlease.Ring) -> None:
        self._blocking = blocking

    def __len__(self) -> int:
        return len(self._blocking)

    def acquire(self, timeout: float | None = None) -> _bridge.Opening[ModelLease]:
        async def acquiring() -> ModelLease:
            ring, deadline = self._blocking, deadline_after(timeout)
            ring._check()
            ticket = await _bridge.take(ring._free, deadline, FREE_SLOT)
            hand_out = functools.partial(ring._hand_out, ticket, deadline)
            release = tensorlease.ModelLease.release
            return ModelLease(await _bridge.call(hand_out, None, release, may_queue=False))

        return _bridge.Opening(acquiring)
