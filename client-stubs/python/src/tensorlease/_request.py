"""An inference that is ready to go, and the sending of it.

Serialised protobuf messages merge when they are joined. So a request is put together from pieces
of bytes, and a loop serialises only what changes: the number and the timeout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorlease import _cuda
from tensorlease._errors import Error, Reason, failure, from_wire
from tensorlease._future import Future
from tensorlease._link import Link
from tensorlease._options import RequestOptions, encode_options
from tensorlease._pins import Pin
from tensorlease._region import Hold
from tensorlease._result import Decoder, Result
from tensorlease._session import Session
from tensorlease._waiting import Deadline, about_to_touch_a_lease, given_up, micros_left
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

_SIGNS_OF_A_RELOAD = (pb.REASON_MODEL_CHANGED, pb.REASON_TENSOR_MISMATCH, pb.REASON_TENSOR_UNKNOWN)


class Request:
    __slots__ = ("decoder", "encoded", "gpus", "holds", "link", "session")

    def __init__(
        self,
        link: Link,
        session: Session,
        encoded: bytes,
        holds: tuple[Hold, ...],
        decoder: Decoder,
    ) -> None:
        self.link = link
        self.session = session
        self.encoded = encoded
        self.holds = holds
        self.decoder = decoder
        self.gpus = [hold.region.gpu for hold in holds if hold.region.gpu is not None]

    def finish(self, options: RequestOptions) -> bytes:
        """Waits for the caller's GPU work, as Triton cannot, and returns the encoded options."""
        if self.gpus:
            stream = _cuda.stream_handle(options.get("cuda_stream"))
            _cuda.wait_for_stream(list(dict.fromkeys(self.gpus)), stream)
        return encode_options(options) if options else b""

    def new_pin(self) -> Pin:
        """Numbers one sending of this request."""
        self.decoder.latest = None
        return Pin(next(self.session.pins.numbers), self.holds)

    def run(self, extra: bytes, deadline: Deadline, pin: Pin | None = None) -> Result:
        """Sends the request, with some more encoded fields, and waits for its result."""
        pins = self.session.pins
        pin = pin or self.new_pin()
        try:
            pins.add(pin)
            answer = self.session.lane.exchange(
                "Infer", self._encode(pin, extra, deadline), deadline
            )
            if not answer.HasField("error"):
                return self._succeeded(pin, answer.reply)
        except BaseException:
            pin.awaited = False
            pins.abandon(pin)
            raise
        pin.awaited = False
        try:
            raise self.failed(pin, answer.error)
        finally:
            del self  # Or an error that is kept would keep the lease, through its traceback.

    def submit(
        self,
        extra: bytes,
        deadline: Deadline,
        *,
        pin: Pin | None = None,
        on_end: Callable[[Error | None], Request | None] = lambda _: None,
        future: Future[Result] | None = None,
    ) -> Future[Result]:
        """Sends the request. `on_end` hears of its end first, and may name one to send next."""
        promised = Future() if future is None else future
        flight = Flight(self.session, pin or self.new_pin())

        def answered(frame: Frame) -> None:
            try:
                if not frame.HasField("error"):
                    on_end(None)
                    if not promised.resolve(self._succeeded(flight.pin, frame.reply)):
                        self.decoder.latest = None
                    return
                error = self.failed(flight.pin, frame.error)
                if (retry := on_end(error)) is not None and not promised.cancelled():
                    retry.submit(extra, deadline, future=promised)
                else:
                    promised.resolve(error)
            except Exception as error:
                promised.resolve(error)

        self.start(flight.pin, extra, deadline, answered, window=0)
        promised.add_done_callback(lambda done: flight.cancel() if done.cancelled() else None)
        return promised

    def start(
        self,
        pin: Pin,
        extra: bytes,
        deadline: Deadline,
        handler: Callable[[Frame], None],
        window: int,
    ) -> None:
        """Starts the call, as a stream if it has a window. `handler` sees to the pin."""
        encoded = self._encode(pin, extra, deadline)
        if window:
            request = pb.InferRequest.FromString(encoded)
            encoded = pb.InferStreamRequest(request=request).SerializeToString()
        method = "InferStream" if window else "Infer"
        pin.given_up = given_up.get()
        try:
            self.session.pins.add(pin)
            if pin.given_up is not None and any(hold.region.private for hold in self.holds):
                raise failure(Reason.SLICE_BUSY, "another task abandoned a request on this lease")
            about_to_touch_a_lease()  # After the pin, so that a later `settle` sees one of the two.
            pin.call = self.session.lane.start(method, encoded, handler, window, deadline=deadline)
        except BaseException:
            pin.awaited = False
            self.session.pins.abandon(pin)
            raise

    def failed(self, pin: Pin, wire: pb.Error) -> Error:
        wire = self.session.explain(wire)
        if wire.reason in _SIGNS_OF_A_RELOAD:
            self.link.catalog.forget()
        elif wire.reason in (pb.REASON_LEASE_LOST, pb.REASON_LEASE_UNKNOWN):
            for hold in self.holds:
                hold.region.reusable = False
        if wire.settled:
            self.session.pins.remove(pin)
        else:
            self.session.pins.abandon(pin)
        return from_wire(wire)

    def _encode(self, pin: Pin, extra: bytes, deadline: Deadline) -> bytes:
        last = pb.InferRequest(
            session=self.session.token, number=pin.number, timeout_us=micros_left(deadline)
        )
        return self.encoded + extra + last.SerializeToString()

    def _succeeded(self, pin: Pin, reply: bytes) -> Result:
        try:
            return self.decoder.decode(reply)
        finally:
            self.session.pins.remove(pin)


class Flight(NamedTuple):
    """A request on the shared connection. Once it has settled, this keeps no lease."""

    session: Session
    pin: Pin

    def cancel(self) -> None:
        if not self.session.is_inherited():
            # The call's last frame says whether it must be settled.
            self.session.pins.give_up(self.pin)
            self.session.lane.cancel(self.pin.call)
