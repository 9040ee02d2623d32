"""An inference that is ready to go, and the sending of it.

Serialised protobuf messages merge when they are joined. So a request is put together from pieces
of bytes, and a loop serialises only what changes: the number and the timeout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from tensorlease import _cuda
from tensorlease._errors import Error, from_wire
from tensorlease._link import Link
from tensorlease._options import RequestOptions, encode_options
from tensorlease._pins import Pin
from tensorlease._region import Hold
from tensorlease._result import Decoder, Result
from tensorlease._session import Session
from tensorlease._waiting import Deadline, about_to_touch_a_lease, micros_left, resolve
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

    def run(self, extra: bytes, deadline: Deadline) -> Result:
        """Sends the request, with some more encoded fields, and waits for its result."""
        pins = self.session.pins
        pin, encoded = self._number(extra, deadline)
        try:
            pins.add(pin)
            answer = self.session.lane.exchange("Infer", encoded)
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
        on_error: Callable[[Error], Request | None] = lambda _: None,
        future: Future[Result] | None = None,
    ) -> Future[Result]:
        """Sends the request. `on_error` hears of a failure first, and may name one to send next."""
        promised = Future() if future is None else future

        def answered(pin: Pin, frame: Frame) -> None:
            try:
                if not frame.HasField("error"):
                    resolve(promised, self._succeeded(pin, frame.reply))
                    return
                error = self.failed(pin, frame.error)
                if (retry := on_error(error)) is not None and not promised.cancelled():
                    retry.submit(extra, deadline, future=promised)
                else:
                    resolve(promised, error)
            except Exception as error:
                resolve(promised, error)

        flight = self.start(extra, deadline, answered, window=0)
        promised.add_done_callback(lambda done: flight.cancel() if done.cancelled() else None)
        return promised

    def start(
        self, extra: bytes, deadline: Deadline, handler: Callable[[Pin, Frame], None], window: int
    ) -> Flight:
        """Starts the call, as a stream if it has a window. `handler` sees to the pin."""
        pin, encoded = self._number(extra, deadline)
        if window:
            request = pb.InferRequest.FromString(encoded)
            encoded = pb.InferStreamRequest(request=request).SerializeToString()
        method = "InferStream" if window else "Infer"
        try:
            self.session.pins.add(pin)
            about_to_touch_a_lease()  # After the pin, so that a later `settle` sees one of the two.
            call = self.session.lane.start(method, encoded, functools.partial(handler, pin), window)
        except BaseException:
            pin.awaited = False
            self.session.pins.abandon(pin)
            raise
        return Flight(self.session, call, pin)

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

    def _number(self, extra: bytes, deadline: Deadline) -> tuple[Pin, bytes]:
        self.decoder.latest = None
        pin = Pin(next(self.session.pins.numbers), self.holds)
        last = pb.InferRequest(
            session=self.session.token, number=pin.number, timeout_us=micros_left(deadline)
        )
        return pin, self.encoded + extra + last.SerializeToString()

    def _succeeded(self, pin: Pin, reply: bytes) -> Result:
        try:
            return self.decoder.decode(reply)
        finally:
            self.session.pins.remove(pin)


class Flight(NamedTuple):
    """A request on the shared connection. Once it has settled, this keeps no lease."""

    session: Session
    call: int
    pin: Pin

    def cancel(self) -> None:
        if not self.session.is_inherited():
            self.session.lane.cancel(self.call)
            self.session.pins.abandon(self.pin)
