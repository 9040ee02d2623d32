"""Sequences for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any

import tensorlease
from tensorlease import Error, Outcome, Result
from tensorlease._deadline import NEVER, Deadline, deadline_after
from tensorlease._future import Future
from tensorlease._inbox import Inbox
from tensorlease._options import InferOptions
from tensorlease._request import Request
from tensorlease._sequence_progress import EARLIER_STEP
from tensorlease.aio import _bridge
from tensorlease.aio._arrays import send_arrays
from tensorlease.aio._leases import ModelLease
from tensorlease.aio._stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Sequence:
    """Steps run in the order in which their coroutines start."""

    def __init__(self, blocking: tensorlease.Sequence) -> None:
        self._blocking = blocking
        self._model = blocking._model
        self._steps = blocking._steps
        self._turn: Inbox[None] = Inbox()
        """Acts as a lock: the task that is sending takes its one item."""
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

        async def submit(request: Request) -> Future[Result]:
            return self._steps.submit(request, deadline, end=end, is_awaited=True)

        try:
            with self._steps.calling():
                async with self._turn_to_step(deadline):
                    if isinstance(inputs, ModelLease):
                        self._blocking._check_lease(inputs._blocking)
                        future = await submit(await inputs._prepare(None, options, deadline))
                    else:
                        future = await send_arrays(self._model, inputs, options, deadline, submit)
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

            async def start(request: Request) -> tensorlease.Stream:
                return self._steps.stream(request, deadline, end=end)

            with self._steps.calling():
                async with self._turn_to_step(deadline):
                    return await send_arrays(
                        self._model, inputs, options, deadline, start, streamed=True
                    )

        return Stream(opening)

    async def end(self, timeout: float | None = None) -> None:
        deadline = deadline_after(timeout)
        await self._end_in_turn(lambda: self._steps.end(deadline), deadline)

    async def close(self) -> None:
        await self._end_in_turn(self._blocking.close, NEVER)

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
            self._steps.check()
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
