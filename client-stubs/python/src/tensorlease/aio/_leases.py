"""Leases and rings for asyncio.

Where the blocking client would wait before touching memory, these raise SLICE_BUSY, since an
index cannot be awaited. After a timeout or a cancellation, `await settle()` first.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

import tensorlease
from tensorlease._datatypes import BYTE, Array
from tensorlease._errors import Reason, failure
from tensorlease._options import RequestOptions
from tensorlease._pins import SETTLING
from tensorlease._ring import FREE_SLOT
from tensorlease._waiting import deadline_after, seconds_left
from tensorlease.aio import _bridge

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class _Releasable:
    _blocking: tensorlease.Lease | tensorlease.ModelLease | tensorlease.Ring

    def release(self) -> None:
        self._blocking.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.release()


def _require(settled: Future[None]) -> None:
    if settled.cancel():
        message = "an earlier request may still touch this lease. Await its settle() first."
        raise failure(Reason.SLICE_BUSY, message)


class Lease(_Releasable, tensorlease.LeaseInfo):
    _blocking: tensorlease.Lease

    def __init__(self, blocking: tensorlease.Lease) -> None:
        super().__init__(blocking._settled().region, blocking.byte_size)
        self._blocking = blocking

    def array(
        self, dtype: DTypeLike = BYTE, shape: int | Sequence[int] | None = None, offset: int = 0
    ) -> Any:
        return self._settled().array(dtype, shape, offset)

    def handle(
        self, dtype: DTypeLike = BYTE, shape: int | Sequence[int] | None = None, offset: int = 0
    ) -> tensorlease.Handle:
        return self._settled().handle(dtype, shape, offset)

    def write(self, data: bytes | bytearray | memoryview | Array, offset: int = 0) -> None:
        self._settled().write(data, offset)

    def read(self, byte_size: int | None = None, offset: int = 0) -> bytes:
        return self._settled().read(byte_size, offset)

    async def settle(self, timeout: float | None = None) -> None:
        await _bridge.wait(self._blocking._watch(), deadline_after(timeout), SETTLING)

    def _settled(self) -> tensorlease.Lease:
        _require(self._blocking._watch(abandoned_only=True))
        return self._blocking


class ModelLease(_Releasable):
    _blocking: tensorlease.ModelLease

    def __init__(self, blocking: tensorlease.ModelLease) -> None:
        self._blocking = blocking

    @property
    def leases(self) -> list[tensorlease.LeaseInfo]:
        return self._blocking.leases

    def __getitem__(self, name: str) -> Any:
        return self._settled()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._settled()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._blocking[name]

    def reshape(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self._blocking.reshape(shapes)

    def handle(self, name: str) -> tensorlease.Handle:
        return self._settled().handle(name)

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
        return await _bridge.wait(
            await _bridge.send(lambda: submit(timeout=seconds_left(deadline)))
        )

    async def settle(self, timeout: float | None = None) -> None:
        await _bridge.wait(self._blocking._watch(), deadline_after(timeout), SETTLING)

    def _settled(self) -> tensorlease.ModelLease:
        _require(self._blocking._watch())
        return self._blocking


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
            slot = await _bridge.take(ring._free, deadline, FREE_SLOT)
            hand_out = functools.partial(ring._hand_out, slot, deadline)
            return ModelLease(await _bridge.call(hand_out, tensorlease.ModelLease.release))

        return _bridge.Opening(acquiring)
