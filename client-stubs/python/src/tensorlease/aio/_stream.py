"""Streams for asyncio.

Dropping a stream stops the model. But a cancelled task's frames, and any generator that it was
reading, can stay in a cycle until the next garbage collection. So a stream also watches the tasks
that read it, and stops when the last of them is cancelled or fails.
"""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import tensorlease
from tensorlease import Result
from tensorlease._deadline import NEVER
from tensorlease._errors import Outcome, Reason, failure
from tensorlease._stream import NEXT_RESPONSE
from tensorlease.aio import _bridge

if TYPE_CHECKING:
    from typing_extensions import Self

_Opening = Callable[[], Coroutine[Any, Any, tensorlease.Stream]]


class Stream(AsyncIterator[Result]):
    """The request is sent when the first response is asked for."""

    def __init__(self, opening: _Opening) -> None:
        self._reading = _Reading(opening)
        weakref.finalize(self, self._reading.close).atexit = False

    def __anext__(self) -> Coroutine[Any, Any, Result]:
        # Not in the coroutine, which `wait_for` may run, and cancel, as a task of its own.
        self._reading.watch_current_task()
        return self._next()

    def close(self) -> None:
        self._reading.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _next(self) -> Result:
        try:
            return await self._reading.next()
        finally:
            del self  # Otherwise a stored traceback would keep the stream running.


class _Reading:
    """The stream's state. Tasks and tracebacks refer to this, so the `Stream` can be collected."""

    def __init__(self, opening: _Opening) -> None:
        self._opening = opening
        self._opened: asyncio.Task[None] | None = None
        self._stream: tensorlease.Stream | None = None
        self._readers: set[asyncio.Task[Any]] = set()
        self._is_closed = self._lost_its_reader = False

    def watch_current_task(self) -> None:
        with contextlib.suppress(RuntimeError):  # No loop runs yet.
            task = asyncio.current_task()
            if task is not None and task not in self._readers and not self._is_closed:
                self._readers.add(task)
                task.add_done_callback(self._on_reader_done)

    async def next(self) -> Result:
        if self._opened is None and not self._is_closed:
            self._opened = asyncio.create_task(self._open())
        if self._opened is not None and self._stream is None and not self._is_closed:
            # Not awaited directly, or giving up on the first response would cancel the request.
            await asyncio.wait([self._opened])
            if not self._opened.cancelled():
                self._opened.result()
        if (stream := self._stream) is not None and not self._is_closed and stream._may_have_more():
            event = await _bridge.take(stream._events, NEVER, NEXT_RESPONSE)
            if (result := stream._accept(event)) is not None:
                return result
        if self._lost_its_reader:
            error = failure(Reason.CANCELLED, "the stream was stopped with the task that read it")
            error.outcome = Outcome.UNKNOWN
            raise error
        raise StopAsyncIteration

    def close(self) -> None:
        """It takes no lock and runs on any thread, since a finalizer calls it."""
        self._is_closed = True
        if (stream := self._stream) is not None:
            stream._close_soon()
        elif (opened := self._opened) is not None:
            _on_its_loop(opened, opened.cancel)
        for task in self._readers.copy():
            _on_its_loop(task, task.remove_done_callback, self._on_reader_done)
        self._readers.clear()

    async def _open(self) -> None:
        self._stream = await self._opening()
        if self._is_closed:
            self._stream.close()

    def _on_reader_done(self, task: asyncio.Task[Any]) -> None:
        self._readers.discard(task)
        # Asking for its exception would keep asyncio from logging that no one has.
        has_failed = task.cancelled() or getattr(task, "_exception", None) is not None
        if has_failed and not (self._readers or self._is_closed):
            self._lost_its_reader = self._stream is None or not self._stream._is_over
            self.close()


def _on_its_loop(task: asyncio.Task[Any], function: Callable[..., object], *arguments: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The loop is closed.
        task.get_loop().call_soon_threadsafe(function, *arguments)
