"""Waiting on an event loop: for futures, and for blocking code on a thread.

A request is always sent from the loop, and its reply is awaited as a future. A thread only does
what comes before and may wait, such as leasing. So no thread waits for a model, and a task that is
cancelled sends nothing afterwards.

The threads are our own. The loop's executor may have just one, which the application is using.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from tensorlease._deadline import NEVER, Deadline
from tensorlease._future import Future
from tensorlease._inbox import Inbox

P = ParamSpec("P")
T = TypeVar("T")

_SHARED_THREADS = 32
_NO_LIMIT = 1 << 20


class _Closable(Protocol):
    async def __aexit__(self, *exception: object) -> None: ...


C = TypeVar("C", bound=_Closable)


@functools.cache
def _threads(_pid: int, count: int) -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(count, "tensorlease-aio")


async def on_thread(function: Callable[[], T], undo: Callable[[T], object] = lambda _: None) -> T:
    """Calls a function that may wait for another task, and so must not queue for a thread.

    If we are cancelled meanwhile, `undo` gets its result.
    """

    def clean_up(done: concurrent.futures.Future[T]) -> None:
        if done.exception() is None:
            undo(done.result())

    running = _start(_NO_LIMIT, function)
    try:
        await _finishes(running, NEVER)
    except asyncio.CancelledError:
        running.add_done_callback(clean_up)
        raise
    return running.result()


def forwarded(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Makes a method that calls this one on its object's `_blocking`."""

    @functools.wraps(method)
    def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        return method(self._blocking, *arguments, **options)

    return call


def threaded(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """As `forwarded`, for a method that blocks."""

    @functools.wraps(method)
    async def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        return await on_thread(lambda: method(self._blocking, *arguments, **options))

    return call


async def on_shared_thread(function: Callable[[], T], deadline: Deadline) -> T:
    """Runs a function on the shared thread pool. The function must enforce the deadline too."""
    running = _start(_SHARED_THREADS, function)
    try:
        if not await _finishes(running, deadline) and running.cancel():
            raise deadline.missed("this client's earlier calls")
        return await wait(running)
    finally:
        running.cancel()


def _start(threads: int, function: Callable[[], T]) -> concurrent.futures.Future[T]:
    return _threads(os.getpid(), threads).submit(contextvars.copy_context().run, function)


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
        left = deadline.seconds_left()
        timer = None if left is None else loop.call_later(left, wake)
        try:
            await woken
        finally:
            if timer is not None:
                timer.cancel()
    return future.done()


async def wait(
    future: concurrent.futures.Future[T], deadline: Deadline = NEVER, awaited: str = ""
) -> T:
    """Awaits a future, which is cancelled if we stop waiting."""
    try:
        if not await _finishes(future, deadline):
            raise deadline.missed(awaited)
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
