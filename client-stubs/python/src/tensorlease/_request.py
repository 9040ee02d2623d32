"""A request that is ready to send, and the code that sends it.

Serialised protobuf messages merge when they are joined. So a request is put together from pieces
of bytes, and a loop serialises only what changes: the number and the timeout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from tensorlease._deadline import Deadline
from tensorlease._errors import Error, Reason, failure, from_wire
from tensorlease._future import Future
from tensorlease._model_handle import ModelHandle
from tensorlease._pending import PendingRequest
from tensorlease._region import Hold
from tensorlease._result import Decoder, Result
from tensorlease._session import Session
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

OnEnd = Callable[[Error | None], None]
"""A callback that learns how a request ended, before the caller does."""

_SIGNS_OF_A_RELOAD = (
    pb.REASON_MODEL_CHANGED,
    pb.REASON_OUTPUT_TOO_SMALL,
    pb.REASON_TENSOR_MISMATCH,
    pb.REASON_TENSOR_UNKNOWN,
)


class Request:
    __slots__ = ("_decoder", "_encoded", "_holds", "_model", "session")

    def __init__(
        self,
        model: ModelHandle,
        session: Session,
        encoded: bytes,
        holds: tuple[Hold, ...],
        decoder: Decoder,
    ) -> None:
        self.session = session
        self._model = model
        self._encoded = encoded
        self._holds = holds
        self._decoder = decoder

    def with_fields(self, encoded: bytes) -> Request:
        return Request(
            self._model, self.session, self._encoded + encoded, self._holds, self._decoder
        )

    def new_pending(self) -> PendingRequest:
        """Gives this attempt its request number."""
        self._decoder.latest = None
        return PendingRequest(next(self.session.pending.numbers), self._holds)

    def run(self, deadline: Deadline, pending: PendingRequest | None = None) -> Result:
        """Sends the request, and waits for its result."""
        session, pending = self.session, pending or self.new_pending()
        try:
            session.pending.add(pending)
            encoded = self._encode(pending, deadline)
            answer = session.connection.exchange("Infer", encoded, deadline, self._model.name.name)
            if not answer.HasField("error"):
                return self._succeeded(pending, answer.reply)
        except BaseException:
            pending.awaited = False
            session.pending.abandon(pending)
            raise
        pending.awaited = False
        try:
            raise self.failed(pending, answer.error)
        finally:
            del self  # Otherwise a stored error's traceback would keep the lease alive.

    def submit(
        self,
        deadline: Deadline,
        pending: PendingRequest | None = None,
        on_end: OnEnd = lambda _: None,
    ) -> Future[Result]:
        future: Future[Result] = Future()
        sent = pending or self.new_pending()
        unanswered = [self]

        def answered(frame: Frame) -> None:
            # Drop the request first, so that the caller's next one can reuse its leases.
            try:
                future.resolve(unanswered.pop()._outcome(sent, frame, on_end, future))
            except Exception as unexpected:
                future.resolve(unexpected)

        self.start(sent, deadline, answered, window=0)
        cancel = functools.partial(self.session.cancel, sent)  # Once settled, it keeps no lease.
        future.add_done_callback(lambda done: cancel() if done.cancelled() else None)
        return future

    def start(
        self,
        pending: PendingRequest,
        deadline: Deadline,
        handler: Callable[[Frame], None],
        window: int,
    ) -> None:
        """Starts the call, as a stream if it has a window. `handler` must settle `pending`."""
        session, method, encoded = self.session, "Infer", self._encode(pending, deadline)
        if window:
            stream = pb.InferStreamRequest(request=pb.InferRequest.FromString(encoded))
            method, encoded = "InferStream", stream.SerializeToString()
        try:
            session.pending.add(pending)
            for hold in self._holds:
                if hold.region.private is not None:
                    message = "another request on this lease was abandoned meanwhile"
                    raise failure(Reason.SLICE_BUSY, message)
            pending.call = session.connection.start(
                method, encoded, handler, window, deadline=deadline, model=self._model.name.name
            )
        except BaseException:
            pending.awaited = False
            session.pending.abandon(pending)
            raise

    def failed(self, pending: PendingRequest, wire: pb.Error) -> Error:
        wire = self.session.explain(wire)
        if wire.reason in _SIGNS_OF_A_RELOAD:
            self._model.memo.info = None
            if wire.reason == pb.REASON_MODEL_CHANGED:
                self._model.memo.revision = 0
        elif wire.reason in (pb.REASON_LEASE_LOST, pb.REASON_LEASE_UNKNOWN):
            for hold in self._holds:
                hold.region.reusable = False
                # This can come before the session's event, and a pool must not touch the lease.
                hold.region.may_be_lost = True
        if wire.settled:
            self.session.pending.remove(pending)
        else:
            self.session.pending.abandon(pending)
        return from_wire(wire)

    def _outcome(
        self, pending: PendingRequest, answer: Frame, on_end: OnEnd, caller: Future[Result]
    ) -> Result | Error:
        if answer.HasField("error"):
            on_end(error := self.failed(pending, answer.error))
            return error
        on_end(None)
        result = self._succeeded(pending, answer.reply)
        if caller.cancelled():
            self._decoder.latest = None
        return result

    def _encode(self, pending: PendingRequest, deadline: Deadline) -> bytes:
        last = pb.InferRequest(
            session=self.session.token, number=pending.number, timeout_us=deadline.micros_left()
        )
        return self._encoded + last.SerializeToString()

    def _succeeded(self, pending: PendingRequest, reply: bytes) -> Result:
        try:
            return self._decoder.decode(reply)
        finally:
            self.session.pending.remove(pending)
