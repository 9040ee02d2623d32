"""Sequences for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any

import tensorlease
from tensorlease import Error, Outcome, Result
from tensorlease._future import Future
from tensorlease._options import InferOptions
from tensorlease._steps import EARLIER_STEP
from tensorlease._waiting import Deadline, Inbox, deadline_after, seconds_left
from tensorlease.aio import _bridge
from tensorlease.aio._leases import ModelLease
from tensorlease.aio._stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Sequence:
    """Steps run in the order in which their coroutines start."""

    def __init__(self, blocking: tensorlease.Sequence) -> None:
        self._blocking = blocking
        self._steps = blocking._steps
        self._turn: Inbox[None] = Inbox()
        """Holds one item, which whoever is sending has taken."""
        self._turn.put(None)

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

        def submit() -> Future[Result]:
            return self._blocking._submit(step, end, deadline, options, is_awaited=True)

        try:
            with self._steps.calling():
                async with self._turn_to_step(deadline):
                    if isinstance(inputs, ModelLease):
                        await inputs.settle(seconds_left(deadline))
                    future = await _bridge.call(submit, deadline, _bridge.cancel)
                return await self._answer(future)
        except BaseException:
            if isinstance(inputs, ModelLease):
                inputs._blocking._shield_abandoned_request()
            raise

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        end: bool = False,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Stream:
        async def opening() -> tensorlease.Stream:
            deadline = deadline_after(timeout)
            with self._steps.calling():
                async with self._turn_to_step(deadline):
                    return await _bridge.call(
                        lambda: self._blocking._stream(inputs, end, deadline, options),
                        deadline,
                        tensorlease.Stream.close,
                    )

        return Stream(opening)

    async def end(self, timeout: float | None = None) -> None:
        deadline = deadline_after(timeout)
        await self._end_in_turn(lambda: self._blocking.end(seconds_left(deadline)), deadline)

    async def close(self) -> None:
        await self._end_in_turn(self._blocking.close, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if exception[0] is None:
            await self.close()
        else:
            self._blocking.__exit__(*exception)

    async def _answer(self, future: Future[Result]) -> Result:
        try:
            return await _bridge.wait(future)
        except asyncio.CancelledError:
            error = None if future.cancelled() else future.exception()
            if isinstance(error, Error) and error.outcome == Outcome.NOT_RUN:
                self._steps.miss(str(error))  # The task was cancelled before it learnt of that.
            raise

    @contextlib.asynccontextmanager
    async def _turn_to_step(self, deadline: Deadline) -> AsyncIterator[None]:
        has_turn = False
        try:
            await _bridge.take(self._turn, deadline, EARLIER_STEP)
            has_turn = True
            yield
        except asyncio.CancelledError:
            self._steps.miss("its task was cancelled")
            raise
        except Exception:
            await asyncio.sleep(0)  # Tasks that were started with this one now show themselves.
            raise
        finally:
            if has_turn:
                self._turn.put(None)

    async def _end_in_turn(self, end: Callable[[], None], deadline: Deadline) -> None:
        has_turn = False
        try:
            await _bridge.take(self._turn, deadline, EARLIER_STEP)
            has_turn = True
            if self._steps.is_open():
                await _bridge.on_thread(end)
        finally:
            self._steps.close()
            if has_turn:
                self._turn.put(None)
