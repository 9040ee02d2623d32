"""Calls of Triton's API that the daemon relays, and what is done when one fails."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from tensorlease._datatypes import BYTE
from tensorlease._deadline import Deadline
from tensorlease._errors import Error
from tensorlease._region import Hold
from tensorlease._session import Session
from tensorlease.accel import _daemon, _report, _routing
from tensorlease.accel._routing import HandMade, Route
from tensorlease.accel._snapshot import Content, in_lease
from tensorlease.v1 import relay_pb2 as relay
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

T = TypeVar("T")

# gRPC's codes.
DEADLINE_EXCEEDED, _NOT_FOUND, _UNAVAILABLE = 4, 5, 14
_DAEMONS_REFUSALS = (7, 8)

_MOST_INLINE_BYTES = 1 << 20
"""Beyond this, inputs that got no lease reach Triton sooner by the program's own connection."""
_MOST_FRAME_BYTES = 63 << 20
_LEAST_VIEWED_BYTES = 1 << 20
"""A smaller output is copied out, so that keeping it does not keep a lease."""

_OF_THE_DAEMON = (
    pb.REASON_CANCELLED,
    pb.REASON_DAEMON_UNAVAILABLE,
    pb.REASON_INVALID_REQUEST,
    pb.REASON_LEASE_LOST,
    pb.REASON_LEASE_UNKNOWN,
    pb.REASON_LIMIT_EXCEEDED,
    pb.REASON_METHOD_UNKNOWN,
    pb.REASON_QUOTA_EXCEEDED,
    pb.REASON_REGISTRATION_FAILED,
    pb.REASON_REVOKED,
    pb.REASON_SESSION_UNKNOWN,
    pb.REASON_SHUTTING_DOWN,
)
"""The reasons for which the daemon may refuse regions and sequences that Triton would take."""
_NOT_THE_MODELS = (
    pb.REASON_LEASE_LOST,
    pb.REASON_OUTPUT_TOO_SMALL,
    pb.REASON_REGISTRATION_FAILED,
    pb.REASON_UPSTREAM_UNAVAILABLE,
)
"""An inline request that fails for these has not had Triton's own answer, whoever's the words."""

_room_wanted: dict[str, int] = {}
"""By model: the bytes of its recent outputs."""


class Failed(Exception):
    """The program is to get this gRPC status, in its own client's way."""

    def __init__(self, failure: relay.Failure) -> None:
        self.code = failure.code
        self.text = failure.text.decode(errors="replace")
        super().__init__(self.text)


class LeasedOutput(NamedTuple):
    hold: Hold
    offset: int
    byte_size: int

    def view(self) -> memoryview:
        """It is read-only, and keeps the lease out of the pool."""
        return memoryview(self.hold.view(self.offset, (self.byte_size,), BYTE)).toreadonly()


class Reply(NamedTuple):
    message: relay.ModelInferResponse
    viewed: dict[int, LeasedOutput]
    """By index: the outputs whose raw contents are left empty."""


class Inference:
    """One request, with the leases that it uses."""

    def __init__(self, route: Route, session: Session, uses: HandMade) -> None:
        self.route = route
        self.session = session
        self.uses = uses
        self.encoded = b""
        self.refusal = ""
        """Why it is to go directly, once the daemon has said so."""
        self._model = ""
        self._is_streamed = False
        self._holds: list[Hold] = []
        self._room: Hold | None = None
        self._leased_bytes = 0

    def fill(self, request: relay.RelayRequest, contents: Sequence[Content | None]) -> bool:
        """Completes a request with its inputs' contents. False if too many got no lease."""
        inline_bytes = 0
        for index, content in enumerate(contents):
            if content is None:
                continue
            if (snapshot := in_lease(self.session, content)) is None:
                inline_bytes += len(content)
                if inline_bytes > (_MOST_FRAME_BYTES if self.uses else _MOST_INLINE_BYTES):
                    return False
                request.infer.raw_input_contents.append(bytes(content))
                continue
            request.infer.raw_input_contents.append(b"")
            place = request.leased_inputs[index]
            place.lease_id, place.byte_size = snapshot.hold.region.id, len(snapshot)
            self._holds.append(snapshot.hold)
            self._leased_bytes += len(snapshot)
        self._model, self._is_streamed = request.infer.model_name, request.stream != 0
        if (wanted := _room_wanted.get(self._model, 0)) >= _daemon.LEAST_LEASED_BYTES:
            self._room = _daemon.take_lease(self.session, wanted)
            if self._room is not None:
                self._holds.append(self._room)
                request.output_room.lease_id = self._room.region.id
                request.output_room.byte_size = self._room.region.byte_size
            elif not self.uses and wanted > _MOST_INLINE_BYTES:
                _room_wanted[self._model] = wanted - wanted // 64  # The replies may have shrunk.
                return False
        request.session = self.session.token
        request.timeout_us = self.route.deadline.micros_left()
        request.is_repeatable, request.from_http = not self.uses, self.route.is_http
        if self.route.headers:
            request.headers.update(self.route.headers)
        self.encoded = request.SerializeToString()
        return True

    async def run(self) -> Reply | None:
        self.route.model = self._model
        try:
            frame = await self.route.ask(self.session, self.encoded)
        except BaseException:
            self.abandon()
            raise
        return await self.conclude(response_in(frame))

    def start(self, handler: Callable[[Frame], None], window: int = 0) -> int:
        """Returns the call's number. The handler keeps this object until the last frame."""
        return start(self.session, self.encoded, self.route.deadline, self._model, handler, window)

    def abandon(self) -> None:
        """Triton may still use the leases, so they go back to the daemon, which waits for it."""
        for hold in self._holds:
            hold.region.reusable = False

    async def conclude(
        self, response: relay.RelayResponse, *, may_repeat: bool = True
    ) -> Reply | None:
        """Returns the reply, or nothing if the request is to go directly, or raises Failed."""
        if not response.HasField("failure"):
            return self._reply(response)
        failure = response.failure
        cause = failure.cause
        if failure.HasField("cause") and (not cause.settled or cause.reason in _NOT_THE_MODELS):
            self.abandon()
        if failure.code == DEADLINE_EXCEEDED or not (may_repeat and self._goes_directly(failure)):
            _report.count_accelerated(self._leased_bytes, 0)
            raise Failed(failure)
        self.refusal = failure.text.decode(errors="replace")
        await _routing.go_directly(self.route, self.uses, self.refusal)
        return None

    def _goes_directly(self, failure: relay.Failure) -> bool:
        cause = failure.cause
        has_not_run = cause.outcome not in (pb.OUTCOME_RAN, pb.OUTCOME_UNKNOWN)
        if self.uses:
            # GPU regions do not survive a restart of the daemon, or of Triton.
            is_region_lost = (
                failure.code == _NOT_FOUND
                and failure.text.startswith(b"Unable to find shared memory region")
                and _routing.has_registered(self.uses.regions)
            )
            return has_not_run and (is_region_lost or cause.reason in _OF_THE_DAEMON)
        if not cause.upstream_message or cause.reason in _NOT_THE_MODELS:
            return True
        # Triton words its refusals differently on each port and on a stream, so it is asked again.
        return has_not_run and cause.reason != pb.REASON_OVERLOADED and not self._is_streamed

    def _reply(self, response: relay.RelayResponse) -> Reply:
        # Halving keeps the room through a few small replies, and then lets it go.
        last_wanted = _room_wanted.get(self._model, 0)
        _room_wanted[self._model] = max(response.output_room_wanted, last_wanted // 2)
        # Even a small gRPC request gains if the daemon sends it over HTTP.
        if self.route.is_http or not response.went_over_http:
            self.route.server.note_reply(self._model, response.output_room_wanted)
        message, viewed, output_bytes = response.infer, {}, 0
        if self._room is not None:
            for index, place in response.leased_outputs.items():
                output = LeasedOutput(self._room, place.offset, place.byte_size)
                output_bytes += place.byte_size
                if place.byte_size >= _LEAST_VIEWED_BYTES and _daemon.may_keep(0):
                    viewed[index] = output
                else:
                    message.raw_output_contents[index] = bytes(output.view())
        _report.count_accelerated(self._leased_bytes, output_bytes)
        self._holds, self._room = [], None
        return Reply(message, viewed)


async def prepare(
    route: Route, request: relay.RelayRequest, contents: Sequence[Content | None], uses: HandMade
) -> Inference | None:
    """Returns nothing if the request is to go directly."""
    if (session := await _routing.choose(route, uses)) is None:
        return None
    inference = Inference(route, session, uses)
    if inference.fill(request, contents):
        return inference
    await _routing.go_directly(route, uses, "its tensors got no lease")
    return None


async def call_about_regions(route: Route, call: relay.RegionCall) -> bytes | None:
    """Returns the response, or nothing if the call is to go directly, or raises Failed."""
    response = await _relay_region_call(route, call)
    name = relay.RegionName.FromString(call.request).name
    if call.method.endswith("Register") and response is not None:
        _routing.note_registered(name, call)
    elif call.method.endswith("Unregister") and route.server.proved_in is not None:
        _routing.note_unregistered(name, call)
    return response


async def _relay_region_call(route: Route, call: relay.RegionCall) -> bytes | None:
    if (session := await _routing.choose(route, _routing.ANYTHING)) is None:
        return None
    request = relay.RelayRequest(session=session.token, region=call)
    response = response_in(await route.ask(session, request.SerializeToString()))
    if response.HasField("failure"):
        failure = response.failure
        is_daemons = failure.HasField("cause") or failure.code in _DAEMONS_REFUSALS
        if failure.code == DEADLINE_EXCEEDED or not is_daemons:
            raise Failed(failure)
        await _routing.go_directly(route, _routing.ANYTHING, Failed(failure).text)
        return None
    return response.region


def response_in(frame: Frame) -> relay.RelayResponse:
    if not frame.HasField("error"):
        return relay.RelayResponse.FromString(frame.reply)
    error = frame.error
    code = DEADLINE_EXCEEDED if error.reason == pb.REASON_TIMEOUT else _UNAVAILABLE
    failure = relay.Failure(code=code, text=error.message.encode(), cause=error)
    return relay.RelayResponse(failure=failure)


def start(
    session: Session,
    request: bytes,
    deadline: Deadline,
    model: str,
    handler: Callable[[Frame], None],
    window: int = 0,
) -> int:
    """Starts a call whose frames go to `handler`, on another thread. Returns its number."""
    try:
        return session.connection.start(
            "Relay", request, handler, window, deadline=deadline, model=model
        )
    except Error as error:
        handler(_routing.not_sent(error))
        return 0


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[[T], None], argument: T) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has been closed.
        loop.call_soon_threadsafe(function, argument)


async def ask_from_asyncio(session: Session, request: bytes, route: Route) -> Frame:
    loop = asyncio.get_running_loop()
    answer: asyncio.Future[Frame] = loop.create_future()

    def resolve(frame: Frame) -> None:
        if not answer.done():
            answer.set_result(frame)

    number = start(
        session, request, route.deadline, route.model, lambda frame: call_on(loop, resolve, frame)
    )
    try:
        return await answer
    except BaseException:
        session.connection.cancel(number)
        raise
