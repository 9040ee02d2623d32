"""The client's one thread: how it is woken and given work, and how others wait for it.

`socket`, `select` and `threading` are used by attribute, so that gevent may patch them late.
"""

from __future__ import annotations

import abc
import contextlib
import logging
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from tensorlease._deadline import Deadline
from tensorlease._errors import invalid
from tensorlease._future import Future
from tensorlease._inbox import Inbox
from tensorlease.v1 import tensorlease_pb2 as pb

T = TypeVar("T")

TICK_SECONDS = 0.5

_log = logging.getLogger("tensorlease")


def guarded(function: Callable[..., object], *arguments: object) -> None:
    """One failing task must not stop the thread that all calls depend on."""
    try:
        function(*arguments)
    except Exception:
        _log.exception("unexpected error on the client's thread")


class Worker(abc.ABC):
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.end: pb.Error | None = None
        """Why no more calls can be made, if that is the case."""
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._tasks: deque[Callable[[], object]] = deque()
        self._at_next_tick: list[Callable[[], object]] = []
        self._next_tick = time.monotonic() + TICK_SECONDS
        self._thread_id = 0

    def soon(self, task: Callable[[], object]) -> None:
        """Has the thread run something. It takes no lock, so finalizers may call it."""
        if self._is_running():
            self._tasks.append(task)
            self._wake()

    def wait(self, future: Future[T], deadline: Deadline, awaited: str) -> T:
        """Waits for a future that this thread completes."""
        if not future.done():
            if self.is_own_thread():
                raise invalid(f"a future's callback cannot wait for {awaited}: use another thread")
            if not future.wait(deadline.seconds_left()):
                raise deadline.missed(awaited)
        return future.result()

    def take(self, inbox: Inbox[T], deadline: Deadline, awaited: str) -> T:
        taker: Future[T] = Future()
        try:
            inbox.take(taker)
            return self.wait(taker, deadline, awaited)
        except BaseException:
            inbox.withdraw(taker)
            raise

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread_id

    @abc.abstractmethod
    def _work(self) -> None:
        """Called again and again until the end."""

    @abc.abstractmethod
    def _tick(self) -> None: ...

    @abc.abstractmethod
    def _wind_up(self) -> None: ...

    def _start_thread(self) -> None:
        threading.Thread(target=self._run, name="tensorlease", daemon=True).start()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"\0", socket.MSG_NOSIGNAL)

    def _is_running(self) -> bool:
        return self.end is None and self.pid == os.getpid()

    def _run(self) -> None:
        self._thread_id = threading.get_ident()
        try:
            while self._is_running():
                self._work()
        finally:
            if self.pid == os.getpid():
                self._wind_up()
            # Under gevent this is a greenlet, which a forked child inherits alive. It must not
            # end there, since `threading` has forgotten it and would fail to clean it up.
            while self.pid != os.getpid():
                time.sleep(3600)

    def _sleep(self, until: float, watched: socket.socket | None = None, events: int = 0) -> bool:
        """Sleeps until then, a tick, a wake-up or the socket. Says whether the socket is ready."""
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        if watched is not None:
            poller.register(watched, events)
        ready = dict(poller.poll(max(min(until, self._next_tick) - time.monotonic(), 0) * 1000))
        if self.pid != os.getpid():
            return False
        if self._wakeup.fileno() in ready:
            self._wakeup.recv(4096)
        return watched is not None and watched.fileno() in ready

    def _run_tasks(self) -> None:
        if time.monotonic() >= self._next_tick:
            self._tasks.extend([*self._at_next_tick, self._tick])
            self._at_next_tick.clear()
            self._next_tick = time.monotonic() + TICK_SECONDS
        while self._tasks and self._is_running():
            guarded(self._tasks.popleft())

    def _close_wakeup(self) -> None:
        self._tasks.clear()
        self._wakeup.close()
        self._waker.close()
