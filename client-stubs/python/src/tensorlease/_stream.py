"""The responses of a decoupled model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorlease._deadline import NEVER, Deadline
from tensorlease._errors import Error
from tensorlease._inbox import Inbox
from tensorlease._pending import PendingRequest
from tensorlease._request import OnEnd, Request
from tensorlease._result import Decoder, Result
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

if TYPE_CHECKING:
    from typing_extensions import Self

NEXT_RESPONSE = "the next response of a stream"
_WINDOW = 32
"""The most responses that wait here for a slow reader."""

Event = bytes | Error | None
"""A reply, or the error or None that ends the stream."""


class Stream(Iterator[Result]):
    """Iterates over a model's responses. Closing or dropping it cancels the model's work.

    An error is raised after the responses that came before it. At most 32 are buffered.
    """

    def __init__(
        self,
        request: Request,
        deadline: Deadline,
        pending: PendingRequest | None = None,
        on_end: OnEnd = lambda _: None,
    ) -> None:
        self._session = request.session
        self._decoder = Decoder(self._session.cache)
        self._events: Inbox[Event] = Inbox()
        self._unacknowledged = 0
        self._is_over = self._is_closed = False
        self._pending = pending = pending or request.new_pending()
        cancel = functools.partial(self._session.cancel, pending)
        self._when_dropped = weakref.finalize(self, self._session.connection.soon, cancel)
        self._when_dropped.atexit = False
        receive = functools.partial(_receive, request, self._events, on_end, pending)
        request.start(pending, deadline, receive, _WINDOW)

    def __next__(self) -> Result:
        try:
            if self._may_have_more():
                event = self._session.connection.take(self._events, NEVER, NEXT_RESPONSE)
                if (result := self._accept(event)) is not None:
                    return result
            raise StopIteration
        finally:
            del self  # Otherwise a stored traceback would keep the stream running.

    def close(self) -> None:
        """Stops the model, and drops the responses that were not read."""
        self._is_over = self._is_closed = True
        if self._when_dropped.detach() and not self._session.is_inherited():
            self._session.cancel(self._pending)
            self._events.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close_soon(self) -> None:
        """As `close`, but takes no lock."""
        self._is_over = self._is_closed = True
        self._session.connection.soon(self.close)

    def _may_have_more(self) -> bool:
        if self._session.is_inherited():
            self._session.check("stream")
        return not self._is_over

    def _accept(self, event: Event) -> Result | None:
        if self._is_closed or not isinstance(event, bytes):
            self._is_over = True
            self._when_dropped.detach()
            self._events.put(None)  # For the next reader, if several are waiting.
            if isinstance(event, Error) and not self._is_closed:
                raise event
            return None
        self._unacknowledged += 1
        if self._unacknowledged >= _WINDOW // 2:
            credit = Frame(call=self._pending.call, credit=self._unacknowledged)
            self._session.connection.send_control(credit)
            self._unacknowledged = 0
        return self._decoder.result_of(pb.InferStreamResponse.FromString(event).response)


def _receive(
    request: Request,
    events: Inbox[Event],
    on_end: OnEnd,
    pending: PendingRequest,
    frame: Frame,
) -> None:
    """Not a method, so that the open call does not keep a dropped stream alive."""
    if frame.HasField("reply"):
        events.put(frame.reply)
    elif frame.HasField("error"):
        error = request.failed(pending, frame.error)
        on_end(error)
        events.put(error)
    else:
        request.session.pending.remove(pending)
        on_end(None)
        events.put(None)
