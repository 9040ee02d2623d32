"""The queue of calls that wait for a daemon, for the socket, or for other calls to finish.

The client keeps fewer than 4,096 calls open. Calls are ranked, and each rank has a higher limit
than the next and is sent first. So a call is never queued behind the calls that depend on it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

from tensorlease._call import Call

CROWDED = 2048
"""With this many calls open, a background call that takes long makes way for others."""

_MOST_OPEN_REQUESTS = 3072
_RESERVED_PLACES = 128
_RELEASE, _BACKGROUND, _OTHER, _URGENT, _INFERENCE = range(5)
_MOST_OPEN = [_MOST_OPEN_REQUESTS + (_INFERENCE - rank) * _RESERVED_PLACES for rank in range(5)]
"""For each rank, the number of open calls at which further ones are queued."""


def _rank(call: Call) -> int:
    if call.is_background:
        return _RELEASE if call.frame.method == "Release" else _BACKGROUND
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
