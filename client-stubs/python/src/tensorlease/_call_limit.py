"""The queue of calls that wait for a daemon, for the socket, or for other calls to finish.

The daemon stops reading from a connection whose open calls hold 256 MiB. Calls to a hung model
would then hold up all others, even those that they wait for. So each model has its own places, of
which a large request takes several.

Calls are also ranked, and sent in that order. An urgent request may take places that others cannot,
so it is never queued behind the requests that depend on it.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterator

from tensorlease._call import Call

MOST_OPEN_REQUESTS = 3072
MOST_OPEN_SETTLES = 256
_BACKGROUND, _OTHER, _URGENT, _INFERENCE = range(4)


def _rank(call: Call) -> int:
    if call.is_background:
        return _BACKGROUND
    if not call.model:
        return _OTHER
    return _URGENT if call.is_urgent else _INFERENCE


class CallLimit:
    """The queued calls. The caller must hold the connection's lock."""

    def __init__(self) -> None:
        self.taken: dict[str, int] = defaultdict(int)
        """The places that open calls have, by model."""
        self._queues: dict[tuple[int, str], OrderedDict[int, Call]] = defaultdict(OrderedDict)

    def __bool__(self) -> bool:
        return any(self._queues.values())

    def __iter__(self) -> Iterator[Call]:
        return iter([call for queue in self._queues.values() for call in queue.values()])

    def get(self, number: int) -> Call | None:
        return next((queue[number] for queue in self._queues.values() if number in queue), None)

    def add(self, call: Call) -> None:
        self._queues[_rank(call), call.model][call.frame.call] = call

    def remove(self, call: Call) -> None:
        for queue in self._queues.values():
            queue.pop(call.frame.call, None)

    def prioritize(self, number: int) -> None:
        if (call := self.get(number)) and number in self._queues[_INFERENCE, call.model]:
            # No interrupt can come between these three.
            call.is_urgent = True
            self._queues[_URGENT, call.model][number] = call
            del self._queues[_INFERENCE, call.model][number]

    def sort(self) -> None:
        """Puts calls that a daemon refused back in the queue, ahead of newer ones."""
        for queue in self._queues.values():
            for number in sorted(queue):
                queue.move_to_end(number)

    def has_place(self, call: Call) -> bool:
        """Settles have their own limit, and the daemon answers other background calls at once."""
        most = 2 * MOST_OPEN_REQUESTS if call.is_urgent else MOST_OPEN_REQUESTS
        return call.is_background or self.taken[call.model] + call.places <= most

    def take_next(self) -> Call | None:
        for key in [key for key, queue in self._queues.items() if not queue]:
            del self._queues[key]
        firsts = [next(iter(queue.values())) for queue in self._queues.values()]
        for call in sorted(firsts, key=lambda first: (_rank(first), first.frame.call)):
            if self.has_place(call):
                return self._queues[_rank(call), call.model].pop(call.frame.call)
        return None
