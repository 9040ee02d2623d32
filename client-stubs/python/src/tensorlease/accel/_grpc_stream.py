"""The streams of tritonclient.grpc and of its aio form.

Each request of a stream is a call of its own to the daemon, whose end says when its leases are
free. The responses are put back in Triton's order: that of the requests, except for a decoupled
model's. Once a request must go directly, the calls that are open finish, and a stream to Triton
takes over with that request and all later ones.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import itertools
import queue
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any, NamedTuple

import grpc
from tritonclient.grpc import service_pb2

from tensorlease.accel import _relay, _routing
from tensorlease.accel._grpc_calls import Route, RpcFailed, response_to, timed_out, whole
from tensorlease.accel._routing import run_now
from tensorlease.v1 import relay_pb2 as relay
from tensorlease.v1.lane_pb2 import Frame

_WINDOW = 32
"""How many responses may be ahead of the program."""

_stream_numbers = itertools.count(1)


@dataclasses.dataclass(eq=False)
class _Call:
    position: int
    request: Any
    inference: _relay.Inference
    number: int = 0
    last: relay.RelayResponse = dataclasses.field(default_factory=relay.RelayResponse)
    is_decoupled: bool = False
    has_parts: bool = False
    is_over: bool = False


class _Message(NamedTuple):
    """What tritonclient reads of a ModelStreamInferResponse."""

    infer_response: Any
    error_message: str = ""


_Event = tuple[_Call, Frame] | None
"""Nothing only wakes the reader."""


class _Calls:
    """One thread or task calls `send` and `finish`, and another the rest."""

    def __init__(self, route: Route, post: Callable[[_Event], None], backlog: Any) -> None:
        self.goes_directly = False
        self._route = route
        self._post = post
        self._backlog = backlog
        """A queue of the requests for the direct stream, which ends with None."""
        self._stream = next(_stream_numbers)
        self._positions = itertools.count()
        self._lock = threading.Lock()
        self._open: set[_Call] = set()
        self._line: deque[_Call] = deque()
        self._repeated: list[_Call] = []
        self._held_back: deque[list[Any]] = deque()
        """For each repeated request, the messages that are due after its response."""
        self._last_step_run = -1
        """The position of the latest step of a sequence that will not be repeated."""
        self._is_finished = False

    async def send(self, request: Any) -> None:
        inference = None if self.goes_directly else await self._route.prepare(request, self._stream)
        with self._lock:
            if inference is None or self.goes_directly:
                self.goes_directly = True
                self._backlog.put_nowait(request)
                self._post(None)
                return
            call = _Call(next(self._positions), request, inference)
            self._open.add(call)
            self._line.append(call)
            call.number = inference.start(lambda frame: self._post((call, frame)), _WINDOW)

    def finish(self) -> None:
        self._is_finished = True
        self._backlog.put_nowait(None)
        self._post(None)

    def is_over(self) -> bool:
        with self._lock:
            return (self._is_finished or self.goes_directly) and not self._open

    def cancel(self) -> None:
        with self._lock:
            self.goes_directly = True  # Nothing more is sent.
            for call in self._open:
                call.inference.abandon()
                call.inference.session.connection.cancel(call.number)

    async def hand_over(self) -> list[Any]:
        """Readies the way for the direct stream, and returns the requests that it begins with."""
        for call in self._repeated:
            if call.inference.uses.is_stateful and call.position < self._last_step_run:
                why = f"a step was refused, and later ones have run: {call.inference.refusal}"
                raise RpcFailed(grpc.StatusCode.ABORTED, why)
        await _routing.go_directly(self._route, _routing.ANYTHING, "the rest of a stream followed")
        return [call.request for call in sorted(self._repeated, key=lambda call: call.position)]

    async def take(self, event: _Event) -> list[Any]:
        """Returns the messages that are now due."""
        if event is None:
            return []
        call, frame = event
        due = []
        response = None if frame.HasField("end") else _relay.response_in(frame)
        if response is not None and response.is_decoupled:
            call.is_decoupled = True
        elif response is not None and response.HasField("part"):
            call.has_parts = True
            part = response.part.SerializeToString()
            due.append(service_pb2.ModelStreamInferResponse.FromString(part))
        elif response is not None:
            call.last = response
        call.is_over = not frame.HasField("reply")
        if call.is_decoupled and call.is_over:
            due += await self._conclude(call)
        elif call.is_decoupled:
            call.inference.session.connection.send_control(Frame(call=frame.call, credit=1))
        while self._line and (self._line[0].is_decoupled or self._line[0].is_over):
            if not (first := self._line.popleft()).is_decoupled:
                messages = await self._conclude(first)
                if not messages:
                    self._held_back.append([])
                (self._held_back[-1] if self._held_back else due).extend(messages)
        return due

    def due_with(self, response: Any) -> list[Any]:
        """A response of the direct stream, and the messages that have waited for it."""
        return [response, *(self._held_back.popleft() if self._held_back else ())]

    def left_over(self) -> list[Any]:
        """Those that still wait when the direct stream ends. A decoupled model need not respond."""
        return list(itertools.chain.from_iterable(self._held_back))

    async def _conclude(self, call: _Call) -> list[Any]:
        try:
            reply = await call.inference.conclude(call.last, may_repeat=not call.has_parts)
        except _relay.Failed as failed:
            if failed.code == _relay.DEADLINE_EXCEEDED:
                raise timed_out() from None
            self._close(call, is_repeated=False)
            return [service_pb2.ModelStreamInferResponse(error_message=failed.text)]
        self._close(call, is_repeated=reply is None)
        if reply is None or call.is_decoupled:
            return []
        reply.message.parameters["triton_final_response"].bool_param = True
        return [_Message(response_to(call.request, reply))]

    def _close(self, call: _Call, *, is_repeated: bool) -> None:
        with self._lock:
            self._open.remove(call)
            if is_repeated:
                self.goes_directly = True
                self._repeated.append(call)
            elif call.inference.uses.is_stateful:
                self._last_step_run = max(self._last_step_run, call.position)


class BlockingStream:
    """What tritonclient uses of grpc's call: its responses, `cancel` and `is_active`."""

    def __init__(self, route: Route, requests: Iterable[Any]) -> None:
        self._route = route
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._backlog: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._calls = _Calls(route, self._events.put, self._backlog)
        self._direct: Any = None
        self._is_cancelled = self._has_ended = False
        self._responses = self._respond()
        threading.Thread(target=self._feed, args=(requests,), daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._responses)

    def is_active(self) -> bool:
        return not (self._is_cancelled or self._has_ended)

    def cancel(self) -> bool:
        was_active, self._is_cancelled = self.is_active(), True
        self._events.put(None)
        if self._direct is not None:
            self._direct.cancel()
        return was_active

    def _feed(self, requests: Iterable[Any]) -> None:
        try:
            for request in requests:
                run_now(self._calls.send(request))
                del request  # It may hold a lease.
        except Exception:
            self.cancel()
            raise
        self._calls.finish()

    def _respond(self) -> Iterator[Any]:
        calls, route = self._calls, self._route
        try:
            while not (self._is_cancelled or calls.is_over()):
                yield from run_now(
                    calls.take(self._events.get(timeout=route.deadline.seconds_left()))
                )
            if calls.goes_directly and not self._is_cancelled:
                requests = itertools.chain(
                    run_now(calls.hand_over()), iter(self._backlog.get, None)
                )
                self._direct = route.original.ModelStreamInfer(
                    map(whole, requests), **route.options()
                )
                if not self._is_cancelled:
                    for response in self._direct:
                        yield from calls.due_with(response)
                    yield from calls.left_over()
                    return
                self._direct.cancel()
            if self._is_cancelled:
                raise RpcFailed(grpc.StatusCode.CANCELLED, "Locally cancelled by application!")
        except queue.Empty:
            raise timed_out() from None
        finally:
            self._has_ended = True
            calls.cancel()


class AioStream:
    """What tritonclient uses of grpc.aio's call: its responses, and `cancel`."""

    def __init__(self, route: Route, requests: AsyncIterable[Any]) -> None:
        loop = asyncio.get_running_loop()
        self._route = route
        self._events: asyncio.Queue[_Event] = asyncio.Queue()
        self._backlog: asyncio.Queue[Any] = asyncio.Queue()
        self._responses: asyncio.Queue[Any] = asyncio.Queue()
        self._room = asyncio.Semaphore(_WINDOW)
        post = functools.partial(_relay.call_on, loop, self._events.put_nowait)
        self._calls = _Calls(route, post, self._backlog)
        self._feeder = loop.create_task(self._feed(requests))
        self._reader = loop.create_task(self._respond())
        self._reader.add_done_callback(self._end)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        try:
            response = await self._responses.get()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if response is not None:
            self._room.release()
            return response
        self._responses.put_nowait(None)
        self._reader.result()
        raise StopAsyncIteration

    def cancel(self) -> bool:
        while not self._reader.done() and not self._responses.empty():
            self._responses.get_nowait()
        return self._reader.cancel()

    def _end(self, reader: asyncio.Task[None]) -> None:
        if not reader.cancelled():
            reader.exception()  # Otherwise asyncio logs one that the program never reads.
        self._feeder.cancel()
        self._calls.cancel()
        self._responses.put_nowait(None)

    async def _feed(self, requests: AsyncIterable[Any]) -> None:
        try:
            async for request in requests:
                await self._calls.send(request)
        except Exception:
            self.cancel()
            raise
        self._calls.finish()

    async def _respond(self) -> None:
        calls, route = self._calls, self._route
        while not calls.is_over():
            try:
                event = await asyncio.wait_for(self._events.get(), route.deadline.seconds_left())
            except asyncio.TimeoutError:
                raise timed_out() from None
            await self._deliver(await calls.take(event))
        if calls.goes_directly:
            requests = self._direct_requests(await calls.hand_over())
            direct = route.original.ModelStreamInfer(requests, **route.options())
            try:
                async for response in direct:
                    await self._deliver(calls.due_with(response))
                await self._deliver(calls.left_over())
            finally:
                direct.cancel()

    async def _deliver(self, responses: list[Any]) -> None:
        for response in responses:
            await self._room.acquire()
            self._responses.put_nowait(response)

    async def _direct_requests(self, first: list[Any]) -> AsyncIterator[Any]:
        for request in first:
            yield whole(request)
        while (request := await self._backlog.get()) is not None:
            yield whole(request)
