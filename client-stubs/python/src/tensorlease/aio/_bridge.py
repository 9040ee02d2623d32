"""Runs the blocking client from an event loop.

A warm request needs no call before it is sent, so it is tried on the loop. Only one that would
block, for a first layout or a new lease, is made again on a thread. Replies are always awaited as
futures, so no thread waits for a model.

The threads are our own. The loop's executor may have just one, which the application is using.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Generic, Protocol, TypeVar

from tensorlease._future import Future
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

_THREADS_FOR_REQUESTS = 32
_NO_LIMIT = 1 << 20


class _Closable(Protocol):
    async def __aexit__(self, *exception: object) -> None: ...


C = TypeVar("C", bound=_Closable)


@functools.cache
def _threads(_pid: int, count: int) -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(count, "tensorlease-aio")


async def on_thread(function: Callable[[], T], undo: Callable[[T], object] = lambda _: None) -> T:
    """Calls a function that may wait for another task, and so must not queue for a thread."""
    return await _run(_NO_LIMIT, function, None, undo)


async def call(
    function: Callable[[], T],
    deadline: Deadline,
    undo: Callable[[T], object] = lambda _: None,
    *,
    may_queue: bool = True,
) -> T:
    """Calls a function that may block. If we are cancelled meanwhile, `undo` gets its result."""
    token = may_block.set(False)
    try:
        return function()
    except WouldBlockError:
        pass
    finally:
        may_block.reset(token)
    return await _run(_THREADS_FOR_REQUESTS if may_queue else _NO_LIMIT, function, deadline, undo)


async def _run(
    threads: int, function: Callable[[], T], deadline: Deadline, undo: Callable[[T], object]
) -> T:
    """The function keeps the deadline itself, once it has a thread."""
    cancelled = threading.Event()

    def work() -> T:
        given_up.set(cancelled)
        return function()

    def clean_up(done: concurrent.futures.Future[T]) -> None:
        if not done.cancelled() and done.exception() is None:
            undo(done.result())

    running = _threads(os.getpid(), threads).submit(contextvars.copy_context().run, work)
    try:
        if not await _finishes(running, None if threads == _NO_LIMIT else deadline):
            if running.cancel():
                raise timed_out("this client's earlier calls")
            await _finishes(running, None)
    except asyncio.CancelledError:
        cancelled.set()
        running.add_done_callback(clean_up)
        raise
    return running.result()


async def _finishes(future: concurrent.futures.Future[Any], deadline: Deadline) -> bool:
    """Waits until a future is done or the deadline has passed, and leaves the future alone."""
    if not future.done():
        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        def on_done(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(wake)

        future.add_done_callback(on_done)
        left = seconds_left(deadline)
        timer = None if left is None else loop.call_later(left, wake)
        try:
            await woken
        finally:
            if timer is not None:
                timer.cancel()
    return future.done()


async def send(submit: Callable[[], concurrent.futures.Future[T]], deadline: Deadline) -> T:
    """Sends a request and awaits its result."""
    return await wait(await call(submit, deadline, cancel))


def cancel(future: concurrent.futures.Future[Any]) -> None:
    future.cancel()


async def wait(
    future: concurrent.futures.Future[T], deadline: Deadline = None, awaited: str = ""
) -> T:
    """Awaits a future, which is cancelled if we stop waiting."""
    try:
        if not await _finishes(future, deadline):
            raise timed_out(awaited)
        return future.result()
    finally:
        future.cancel()


async def take(inbox: Inbox[T], deadline: Deadline, awaited: str) -> T:
    taker: Future[T] = Future()
    try:
        inbox.take(taker)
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
