"""Runs the blocking client from an event loop.

A warm request needs no call before it is sent, so it is tried on the loop. Only one that would
block, for a first layout or a new lease, is made again on a thread. Replies are always awaited as
futures, so no thread waits for a model.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, Generic, Protocol, TypeVar

from tensorlease._waiting import (
    Deadline,
    Inbox,
    WouldBlockError,
    given_up,
    may_block,
    seconds_left,
    timed_out,
)

T = TypeVar("T")


class _Closable(Protocol):
    async def __aexit__(self, *exception: object) -> None: ...


C = TypeVar("C", bound=_Closable)


async def call(function: Callable[[], T], undo: Callable[[T], object] = lambda _: None) -> T:
    """Calls a function that may block. If we are cancelled meanwhile, `undo` gets its result."""
    token = may_block.set(False)
    try:
        return function()
    except WouldBlockError:
        pass
    finally:
        may_block.reset(token)

    cancelled = threading.Event()

    def on_thread() -> T:
        given_up.set(cancelled)
        return function()

    def clean_up(done: asyncio.Future[T]) -> None:
        if not done.cancelled() and done.exception() is None:
            undo(done.result())

    running = asyncio.ensure_future(asyncio.to_thread(on_thread))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set()
        running.add_done_callback(clean_up)
        raise


async def send(submit: Callable[[], Future[T]]) -> Future[T]:
    return await call(submit, Future.cancel)


async def wait(future: Future[T], deadline: Deadline = None, awaited: str = "") -> T:
    """Awaits a future, which is cancelled if we stop waiting."""
    try:
        if not future.done():
            wrapped = asyncio.wrap_future(future)
            try:
                await asyncio.wait([wrapped], timeout=seconds_left(deadline))
            finally:
                if not wrapped.cancel():
                    wrapped.exception()  # Or asyncio logs that no one looked.
        if not future.done():
            raise timed_out(awaited)
        return future.result()
    finally:
        future.cancel()


async def take(inbox: Inbox[T], deadline: Deadline, awaited: str) -> T:
    taker = inbox.take()
    try:
        return await wait(taker, deadline, awaited)
    except BaseException:
        inbox.withdraw(taker)
        raise


class Opening(Awaitable[C], Generic[C]):
    """Something being opened: `await` it, or use it in `async with` to close it as well."""

    def __init__(self, opening: Callable[[], Coroutine[Any, Any, C]]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, C]:
        return self._opening().__await__()

    async def __aenter__(self) -> C:
        self._opened = await self
        return self._opened

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.__aexit__(*exception)
