"""The leases that plain requests take by themselves, and can mostly do without."""

from __future__ import annotations

import time

from tensorlease._connection import Connection
from tensorlease._deadline import Deadline
from tensorlease._errors import Error, Reason
from tensorlease._inbox import Inbox
from tensorlease._lease_cache import NO_ROOM, LeaseCache, WaitLimit
from tensorlease._region import HOST, Hold, Placement

_PROMPT_ANSWER_SECONDS = 0.1
"""The daemon refuses a lease within this if it can never fit. Otherwise it first waits for room."""
_REFUSAL_PAUSE_SECONDS = 2.0
"""For this long after a wait in vain, requests that can do without a new lease ask for none."""


class ScratchLeases:
    def __init__(self, cache: LeaseCache, connection: Connection) -> None:
        self._cache = cache
        self._connection = connection
        self._paused_until: dict[Placement, float] = {}
        self._turn: Inbox[None] = Inbox()
        """Acts as a lock, so that a lease that is still being granted is not overlooked."""
        self._turn.put(None)

    def take_idle(self, where: Placement, byte_size: int) -> Hold | None:
        if hold := self._cache.take_idle(where, byte_size, for_caller=False):
            hold.region.serves_request = where == HOST
        return hold

    def take_if_free(self, where: Placement, byte_size: int, deadline: Deadline) -> Hold | None:
        """Returns None if there is no room, while there is still time to do without."""
        hold = self.take_idle(where, byte_size)
        if hold or (asked_at := time.monotonic()) < self._paused_until.get(where, 0):
            return hold
        try:
            return self._take(where, byte_size, deadline.halfway(_PROMPT_ANSWER_SECONDS))
        except Error as error:
            self._pause_if_waited(where, error, asked_at)
            if error.reason not in (*NO_ROOM, Reason.TIMEOUT) or deadline.seconds_left() == 0:
                raise
            return None

    def take_in_turn(self, byte_size: int, deadline: Deadline) -> Hold:
        """Asks for host memory again for as long as earlier requests have leases to give back."""
        if self._connection.is_own_thread():  # No request can finish meanwhile.
            return self._take(HOST, byte_size, deadline)
        self._connection.take(self._turn, deadline, "room for a lease")
        try:
            while True:
                was_busy, asked_at = self._cache.serves_requests(), time.monotonic()
                try:
                    return self._take(HOST, byte_size, deadline)
                except Error as error:
                    may_fit = self._pause_if_waited(HOST, error, asked_at)
                    is_busy = was_busy or self._cache.serves_requests()
                    if not (error.reason in NO_ROOM and may_fit and is_busy):
                        raise
        finally:
            self._turn.put(None)

    def _take(self, where: Placement, byte_size: int, deadline: Deadline) -> Hold:
        hold = self._cache.take(where, byte_size, WaitLimit(deadline), for_caller=False)
        hold.region.serves_request = where == HOST
        return hold

    def _pause_if_waited(self, where: Placement, error: Error, asked_at: float) -> bool:
        now = time.monotonic()
        was_slow = error.reason in NO_ROOM and now - asked_at >= _PROMPT_ANSWER_SECONDS
        if has_waited := was_slow or error.reason == Reason.TIMEOUT:
            self._paused_until[where] = now + _REFUSAL_PAUSE_SECONDS
        return has_waited
