"""Which memory the requests that have not settled may still touch.

A request is pinned before it is sent, and a pin keeps its leases out of the pool. Only the
daemon's word removes a pin: a reply, an error marked as settled, or the answer to Settle, which is
asked in the background for every request whose caller or daemon has gone.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from concurrent.futures import Future

from tensorlease._errors import Error, from_wire
from tensorlease._lane import Lane
from tensorlease._region import Hold
from tensorlease._waiting import resolve
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

SETTLING = "an earlier request to finish with the lease"


class Pin:
    __slots__ = ("awaited", "holds", "number", "settling")

    def __init__(self, number: int, holds: tuple[Hold, ...]) -> None:
        self.number = number
        self.holds = holds
        self.awaited = True
        """Whether a caller still expects the reply."""
        self.settling = False


class Pins:
    def __init__(self, lane: Lane, token: str) -> None:
        self.numbers = itertools.count(1)
        self._lane = lane
        self._token = token
        self._open: dict[int, Pin] = {}
        self._watchers: dict[Future[None], tuple[set[int], float]] = {}
        """The requests that each waits for, and since when."""
        self._end: pb.Error | None = None

    def add(self, pin: Pin) -> None:
        self._open[pin.number] = pin
        for hold in pin.holds:
            hold.region.pins.add(pin.number)

    def remove(self, pin: Pin) -> None:
        for hold in pin.holds:
            hold.region.pins.discard(pin.number)
        pin.holds = ()
        self._open.pop(pin.number, None)
        if self._watchers:
            self._notify()

    def abandon(self, pin: Pin) -> None:
        """Keeps the pin until the daemon says that its request has settled."""
        pin.awaited = False
        if not pin.holds:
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
            numbers = {n for n in numbers if (pin := self._open.get(n)) and not pin.awaited}
        future: Future[None] = Future()
        self._watchers[future] = numbers, time.monotonic()
        self._notify()
        return future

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

    def _notify(self) -> None:
        lane = self._lane
        for future, (numbers, since) in self._watchers.copy().items():
            if (end := lane.end or self._end) is not None:
                resolve(future, from_wire(end))
            elif not any(number in self._open for number in numbers):
                resolve(future, None)
            elif (away := lane.away_since) and max(away, since) + lane.patience <= time.monotonic():
                resolve(future, from_wire(lane.unavailable()))
            if future.done():
                self._watchers.pop(future, None)
