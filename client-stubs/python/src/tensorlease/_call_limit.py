"""The queue of calls that wait for a daemon, for the socket, or for other calls to finish.

Calls are ranked. Each rank has a higher limit on open calls than the next, and is sent first. So a
call is never queued behind the calls that depend on it.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator

from tensorlease._call import Call

MOST_OPEN_REQUESTS = 3072
MOST_OPEN_SETTLES = 256
_RESERVED_PLACES = 128
_BACKGROUND, _OTHER, _URGENT, _INFERENCE = range(4)
_MOST_OPEN = [
    math.inf,  # Settles have their own limit, and the daemon answers the others at once.
    MOST_OPEN_REQUESTS + MOST_OPEN_SETTLES + 2 * _RESERVED_PLACES,
    MOST_OPEN_REQUESTS + MOST_OPEN_SETTLES + _RESERVED_PLACES,
    MOST_OPEN_REQUESTS,
]
"""For each rank, the number of open calls at which further ones are queued."""


def _rank(call: Call) -> int:
    if call.is_background:
        return _BACKGROUND
    if call.frame.method not in ("Infer", "InferStream"):
        return _OTHER
    return _URGENT if call.is_urgent else _INFERENCE


class CallLimit:
    """The queued calls. The caller must hold the connection's lock."""

    def __init__(self) -> None:
        self._queues: list[OrderedDict[int, Call]] = [OrderedDict() for _ in _MOST_OPEN]

    def __bool__(self) -> bool:
        return any(self._queues)

    def __iter__(self) -> Iterator[Call]:
        return iter([call for queue in self._queues for call in queue.values()])

    def get(self, number: int) -> Call | None:
        return next((queue[number] for queue in self._queues if number in queue), None)

    def add(self, call: Call) -> None:
        self._queues[_rank(call)][call.frame.call] = call

    def remove(self, call: Call) -> None:
        for queue in self._queues:
            queue.pop(call.frame.call, None)

    def prioritize(self, number: int) -> None:
        if (call := self._queues[_INFERENCE].get(number)) is not None:
            call.is_urgent = True
            # No interrupt can come between these two.
            self._queues[_URGENT][number] = call
            del self._queues[_INFERENCE][number]

    def sort(self) -> None:
        """Puts calls that a daemon refused back in the queue, ahead of newer ones."""
        for queue in self._queues:
            for number in sorted(queue):
                queue.move_to_end(number)

    def take_next(self, open_calls: int) -> Call | None:
        for queue, most_open in zip(self._queues, _MOST_OPEN, strict=True):
            if queue and open_calls < most_open:
                return queue.popitem(last=False)[1]
        return None
