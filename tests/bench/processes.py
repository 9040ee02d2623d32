"""Python clients in processes of their own, and what processes use of the processor."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.by_hand import remove_regions_of
from support import DEADLINE

Service = Callable[..., AbstractContextManager[Callable[..., Any]]]

# This process uses grpcio, which does not survive a fork. The server has only imported it.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["bench.turns"])
_libc = ctypes.CDLL(None)


class Child:
    """A process that enters a context manager, and calls the function that it yields on demand."""

    def __init__(self, service: Service, *arguments: object) -> None:
        self._pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs, service, arguments))
        self.process.start()
        theirs.close()

    def begin(self, *arguments: object) -> None:
        self._pipe.send(arguments)

    def is_done(self) -> bool:
        return self._pipe.poll()

    def result(self) -> Any:
        try:
            return self._pipe.recv()
        except EOFError:
            raise RuntimeError("a client's process has failed") from None

    def call(self, *arguments: object) -> Any:
        self.begin(*arguments)
        return self.result()

    def close(self) -> None:
        self._pipe.close()
        self.process.join(DEADLINE)
        self.process.kill()
        remove_regions_of(self.process.pid or 0)


@contextlib.contextmanager
def children(count: int, service: Service, *arguments: object) -> Iterator[list[Child]]:
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(Child(service, *arguments)))
            for _ in range(count)
        ]


def _serve(pipe: Connection, service: Service, arguments: tuple[object, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hangs up instead.
    with service(*arguments) as function, contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(function(*pipe.recv()))


def cpu_clock(pids: list[int]) -> Callable[[], float]:
    """Gives the seconds for which these processes have run, all their threads included."""
    last_read: dict[int, float] = {}
    for pid in pids:
        clock = ctypes.c_int()
        if _libc.clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
            last_read[clock.value] = 0.0

    def read() -> float:
        for clock in last_read:
            with contextlib.suppress(OSError):  # It has ended.
                last_read[clock] = time.clock_gettime(clock)
        return sum(last_read.values())

    return read


def family_cpu_clock() -> Callable[[], float]:
    """As `cpu_clock`, for this process and the descendants that it has now."""
    offspring: dict[int, list[int]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            _state, parent, *_ = (process / "stat").read_text().rpartition(")")[2].split()
            offspring.setdefault(int(parent), []).append(int(process.name))
    family = [os.getpid()]
    for pid in family:
        family.extend(offspring.get(pid, []))
    return cpu_clock(family)
