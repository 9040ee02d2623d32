"""Which memory the requests that have not settled may still touch.

A request is pinned before it is sent, and a pin keeps its leases out of the pool. Only the
daemon's word removes a pin: a reply, an error marked as settled, or the answer to Settle, which is
asked in the background for every request whose caller or daemon has gone.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from tensorlease._errors import Error, from_wire
from tensorlease._future import Future
from tensorlease._lane import Lane
from tensorlease._region import Hold
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

SETTLING = "an earlier request to finish with the lease"


class Pin:
    __slots__ = ("awaited", "call", "given_up", "holds", "is_step", "number", "settling")

    def __init__(self, number: int, holds: tuple[Hold, ...]) -> None:
        self.number = number
        self.holds = holds
        self.awaited = True
        """Whether a caller still expects the reply."""
        self.settling = False
        self.call = 0
        """Its number on the shared connection, if it goes there."""
        self.given_up: threading.Event | None = None
        """Set when the task is cancelled for which a thread sends the request."""
        self.is_step = False
        """A step that is abandoned is settled even without memory, which bars a late arrival."""


class _Watch(NamedTuple):
    numbers: set[int]
    since: float
    until_settled: bool
    """Or else only until no caller expects their replies."""


class Pins:
    def __init__(self, lane: Lane, token: str) -> None:
        self.numbers = itertools.count(1)
        self._lane = lane
        self._token = token
        self._open: dict[int, Pin] = {}
        self._watchers: dict[Future[None], _Watch] = {}
        self._end: pb.Error | None = None

    def add(self, pin: Pin) -> None:
        self._open[pin.number] = pin
        for hold in pin.holds:
            hold.region.pins.add(pin.number)

    def remove(self, pin: Pin) -> None:
        for hold in pin.holds:
            hold.region.pins.discard(pin.number)
        pin.holds, pin.is_step = (), False
        self._open.pop(pin.number, None)
        if self._watchers:
            self._notify()

    def give_up(self, pin: Pin) -> None:
        """The caller has gone."""
        pin.awaited = False
        if self._watchers:
            self._notify()

    def abandon(self, pin: Pin) -> None:
        """Keeps the pin until the daemon says that its request has settled."""
        self.give_up(pin)
        if not (pin.holds or pin.is_step):
            self.remove(pin)
            return
        if pin.settling:
            return

        def settled(frame: Frame) -> None:
            if frame.HasField("reply"):
                self.remove(pin)
            else:
                pin.settling = False

        request = pb.SettleRequest(session=self._token, number=pin.number)
        try:
            pin.settling = True
            self._lane.start("Settle", request.SerializeToString(), settled, is_chore=True)
        except Error:
            pass  # The session has ended.
        except BaseException:
            pin.settling = False
            raise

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
        """Makes up for a Settle that failed, or an interrupt that skipped a step here."""
        for pin in self._open.copy().values():
            if not pin.awaited:
                self.abandon(pin)
        self._notify()

    def close(self, why: pb.Error) -> None:
        """The session has ended: nothing is reused any more, and the daemon does the waiting."""
        self._end = why
        for pin in self._open.copy().values():
            pin.holds = ()
        self._notify()

    def _is_awaited(self, number: int) -> bool:
        if (pin := self._open.get(number)) is None or not pin.awaited:
            return False
        return pin.given_up is None or not pin.given_up.is_set()

    def _watch(self, watch: _Watch) -> Future[None]:
        future: Future[None] = Future()
        self._watchers[future] = watch
        self._notify()
        return future

    def _notify(self) -> None:
        lane = self._lane
        for future, (numbers, since, until_settled) in self._watchers.copy().items():
            is_busy = self._open.__contains__ if until_settled else self._is_awaited
            if (end := lane.end or self._end) is not None:
                future.resolve(from_wire(end))
            elif not any(map(is_busy, numbers)):
                future.resolve(None)
            elif (away := lane.away_since) and max(away, since) + lane.patience <= time.monotonic():
                future.resolve(from_wire(lane.unavailable()))
            if future.done():
                self._watchers.pop(future, None)
