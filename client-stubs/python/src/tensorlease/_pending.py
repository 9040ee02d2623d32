"""Tracks requests that have not settled, and the memory that they may still use.

A request pins its leases before it is sent, which keeps them out of the cache. Only the daemon can
settle it: with a response, an error marked as settled, or the answer to Settle. Settle is called in
the background for every request whose caller or daemon has gone. It lasts as long as a hung model
does, so only some of those calls are open at once.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from tensorlease._call_limit import MOST_OPEN_SETTLES
from tensorlease._connection import Connection
from tensorlease._errors import Error, from_wire
from tensorlease._future import Future
from tensorlease._region import Hold
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

SETTLING = "an earlier request to finish with the lease"

_CROWDED_SETTLE_MICROS = 100_000
"""How long a Settle stays open before it makes way for others that are queued."""


class PendingRequest:
    __slots__ = ("awaited", "call", "holds", "is_step", "number")

    def __init__(self, number: int, holds: tuple[Hold, ...]) -> None:
        self.number = number
        self.holds = holds
        self.awaited = True
        """Whether a caller still expects the reply."""
        self.call = 0
        """Its number on the shared socket, if it goes there."""
        self.is_step = False
        """An abandoned step needs Settle even without memory, to stop it from running late."""


class _Watch(NamedTuple):
    numbers: set[int]
    since: float
    until_settled: bool
    """If false, the watch ends as soon as no caller is waiting for those requests."""


class PendingRequests:
    def __init__(self, connection: Connection, token: str) -> None:
        self.numbers = itertools.count(1)
        self._connection = connection
        self._token = token
        self._open: dict[int, PendingRequest] = {}
        self._to_settle: OrderedDict[int, PendingRequest] = OrderedDict()
        self._settling: set[int] = set()
        """The numbers for which a Settle is open."""
        self._watchers: dict[Future[None], _Watch] = {}
        self._end: pb.Error | None = None

    def add(self, request: PendingRequest) -> None:
        self._open[request.number] = request
        for hold in request.holds:
            hold.region.pins.add(request.number)

    def remove(self, request: PendingRequest) -> None:
        for hold in request.holds:
            hold.region.pins.discard(request.number)
            hold.region.serves_request = False
        request.holds, request.is_step = (), False
        self._open.pop(request.number, None)
        if self._watchers:
            self._notify()

    def give_up(self, request: PendingRequest) -> None:
        """The caller has gone."""
        request.awaited = False
        if self._watchers:
            self._notify()

    def abandon(self, request: PendingRequest) -> None:
        """Keeps the leases pinned until the daemon says that the request has settled."""
        self.give_up(request)
        if not (request.holds or request.is_step):
            self.remove(request)
        elif request.number not in self._settling:
            self._to_settle[request.number] = request
            self._settle_queued()

    def watch(self, holds: Iterable[Hold], *, abandoned_only: bool = False) -> Future[None]:
        """A future for the settling of the requests that now use these leases."""
        numbers = {number for hold in holds for number in hold.region.pins.copy()}
        if abandoned_only:
            numbers = {number for number in numbers if not self._is_awaited(number)}
        return self._watch(_Watch(numbers, time.monotonic(), until_settled=True))

    def watch_callers(self, hold: Hold) -> Future[None]:
        """A future for the requests that now use a lease to be answered or abandoned."""
        return self._watch(_Watch(hold.region.pins.copy(), time.monotonic(), until_settled=False))

    def has_awaited(self, hold: Hold) -> bool:
        return any(map(self._is_awaited, hold.region.pins.copy()))

    def has_abandoned(self, hold: Hold) -> bool:
        numbers = hold.region.pins.copy()
        return any(number in self._open and not self._is_awaited(number) for number in numbers)

    def tick(self) -> None:
        """Retries a Settle that failed, and finishes any work that an interrupt cut short."""
        for request in self._open.copy().values():
            if not request.awaited:
                self.abandon(request)
        self._notify()

    def close(self, why: pb.Error) -> None:
        """Forgets all requests, once the session has ended and no lease will be reused."""
        self._end = why
        for request in self._open.copy().values():
            request.holds = ()
        self._notify()

    def _settle_queued(self) -> None:
        with contextlib.suppress(KeyError):  # Another thread has taken the last.
            while self._to_settle and len(self._settling) < MOST_OPEN_SETTLES:
                self._settle(self._to_settle.popitem(last=False)[1])

    def _settle(self, request: PendingRequest) -> None:
        def answered(frame: Frame) -> None:
            if frame.HasField("reply"):
                self.remove(request)
            self._settling.discard(request.number)
            self._settle_queued()

        settle = pb.SettleRequest(session=self._token, number=request.number)
        try:
            self._settling.add(request.number)
            if len(self._settling) > MOST_OPEN_SETTLES // 2:
                settle.timeout_us = _CROWDED_SETTLE_MICROS
            self._connection.start(
                "Settle", settle.SerializeToString(), answered, is_background=True
            )
        except Error:
            pass  # The session has ended.
        except BaseException:
            self._settling.discard(request.number)
            raise

    def _is_awaited(self, number: int) -> bool:
        return (request := self._open.get(number)) is not None and request.awaited

    def _watch(self, watch: _Watch) -> Future[None]:
        future: Future[None] = Future()
        self._watchers[future] = watch
        self._notify()
        return future

    def _notify(self) -> None:
        connection = self._connection
        for future, (numbers, since, until_settled) in self._watchers.copy().items():
            is_busy = self._open.__contains__ if until_settled else self._is_awaited
            if (end := connection.end or self._end) is not None:
                future.resolve(from_wire(end))
            elif not any(map(is_busy, numbers)):
                future.resolve(None)
            elif (away := connection.away_since) and max(
                away, since
            ) + connection.reconnect_wait <= time.monotonic():
                future.resolve(from_wire(connection.unavailable()))
            if future.done():
                self._watchers.pop(future, None)
