"""A run of requests to a stateful model."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from tensorlease._catalog import ModelInfo
from tensorlease._errors import Error, Outcome, Reason, failure, invalid
from tensorlease._link import Link
from tensorlease._model_lease import ModelLease
from tensorlease._options import INFER_KEYS, InferOptions, check_keys, whole_number
from tensorlease._request import Request
from tensorlease._result import Result
from tensorlease._stream import Stream
from tensorlease._target import Target
from tensorlease._waiting import Deadline, about_to_block, deadline_after, micros_left
from tensorlease.v1 import tensorlease_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")
Step = Mapping[str, Any] | ModelLease

_handles = itertools.count(1)


class _State:
    """How far a sequence has got. It is apart from `Sequence`, so as to outlive a dropped one."""

    def __init__(self, link: Link, model: str, key: pb.Sequence, started: bool) -> None:
        self.link = link
        self.session = link.session()
        self.model = model
        self.key = key
        self.started = started
        self.ended = False
        self.closed = False

    @contextlib.contextmanager
    def advance(self, end: bool) -> Iterator[tuple[bytes, Callable[[Error], None]]]:
        """Gives the next step's encoded fields, and what to call if that step fails later."""
        self.check()
        start = not self.started
        self.started, self.ended = True, end

        def on_error(error: Error) -> None:
            if error.outcome == Outcome.NOT_RUN:
                self.started &= not start
                self.ended &= not end
            elif end:
                self.make_sure_of_end(error)

        fields = pb.InferRequest(sequence=self.key, sequence_start=start, sequence_end=end)
        try:
            yield fields.SerializeToString(), on_error
        except Error as error:
            on_error(error)
            raise

    def check(self) -> None:
        if self.session.is_superseded():
            if self.started and not self.key.shared:
                message = "the daemon was stopped and started, which ended this sequence"
                raise failure(Reason.SEQUENCE_LOST, f"{message}. Begin another.")
            self.session = self.link.session()
        self.session.check("sequence")
        if self.ended or self.closed:
            message = "this sequence has ended. Begin another with model.sequence()."
            raise failure(Reason.SEQUENCE_NOT_STARTED, message)

    def end_request(self, deadline: Deadline) -> pb.EndSequenceRequest:
        return pb.EndSequenceRequest(
            session=self.session.token,
            model=self.model,
            sequence=self.key,
            timeout_us=micros_left(deadline),
        )

    def needs_ending(self) -> bool:
        return self._is_ours_to_end() and self.started and not (self.ended or self.closed)

    def end_in_background(self) -> None:
        if self.needs_ending():
            self._tell_end()
        self.closed = True

    def make_sure_of_end(self, error: Error) -> None:
        """An end that went with its daemon would leave the sequence open in the next."""
        is_away = self.session.lane.away_since is not None
        if self._is_ours_to_end() and (is_away or error.reason == Reason.DAEMON_UNAVAILABLE):
            self._tell_end()

    def _is_ours_to_end(self) -> bool:
        session = self.session
        usable = session.end is None and session.lane.end is None and not session.is_inherited()
        return usable and not self.key.shared

    def _tell_end(self) -> None:
        with contextlib.suppress(Error):  # It was closed meanwhile, which ends the sequence too.
            self.session.lane.tell("EndSequence", self.end_request(None).SerializeToString())


class Sequence:
    """Steps that a stateful model runs in order, from `model.sequence`.

    A step's inputs are arrays, as for `model.infer`, or a filled `ModelLease`.
    """

    def __init__(self, target: Target, id: int | str | None, shared: bool, start: bool) -> None:
        if shared and id is None:
            raise invalid("a shared sequence needs an id, by which other processes name it")
        if not start and not shared:
            raise invalid("start=False continues a shared sequence, so it needs shared=True")
        if id is None:
            key = pb.Sequence(handle=next(_handles))
        elif isinstance(id, str):
            key = pb.Sequence(text_id=id, shared=shared)
        else:
            key = pb.Sequence(id=whole_number("a sequence's id", id, 1, bits=63), shared=shared)
        self._target = target
        self._state = _State(target.link, target.model.name, key, started=not start)
        self._lane = self._state.session.lane
        self._order = threading.RLock()
        self._is_pipelined = False
        when_dropped = weakref.finalize(self, self._lane.soon, self._state.end_in_background)
        when_dropped.atexit = False

    def infer(
        self,
        inputs: Step,
        *,
        end: bool = False,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Result:
        """Runs the next step, and with `end` the last."""
        deadline = deadline_after(timeout)

        def run(request: Request, extra: bytes) -> Result:
            # Steps keep their order only on one connection.
            if self._is_pipelined:
                future = self._submit(request, extra, end, deadline)
                try:
                    return self._lane.wait(future, None, "a step of a sequence")
                finally:
                    future.cancel()
            with self._order, self._state.advance(end) as (fields, _):
                return request.run(extra + fields, deadline)

        return self._step(inputs, options, deadline, run)

    def submit(
        self,
        inputs: Step,
        *,
        end: bool = False,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Future[Result]:
        """As `infer`, but returns once the step is sent. Steps run in the order of these calls."""
        deadline = deadline_after(timeout)
        submit = functools.partial(self._submit, end=end, deadline=deadline)
        self._refresh_before_start(deadline)
        return self._step(inputs, options, deadline, submit)

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        end: bool = False,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Stream:
        """Runs the next step of a model that is decoupled too."""
        deadline = deadline_after(timeout)

        def start(request: Request, extra: bytes) -> Stream:
            with self._order, self._state.advance(end) as (fields, on_error):
                self._is_pipelined = True
                return Stream(request, extra + fields, deadline, on_error)

        self._refresh_before_start(deadline)
        return self._step(inputs, options, deadline, start, streamed=True)

    def end(self, timeout: float | None = None) -> None:
        """Ends the sequence, a shared one too, with a last step of zeros that the daemon sends."""
        state = self._state
        if state.started and not (state.ended or state.closed):
            state.check()
            about_to_block()
            request = state.end_request(deadline_after(timeout))
            state.closed = True
            in_order = self._is_pipelined
            try:
                state.session.call(
                    "EndSequence", request, pb.EndSequenceResponse, in_order=in_order
                )
            except Error as error:
                state.make_sure_of_end(error)
                raise
        state.closed = True

    def close(self) -> None:
        """Ends the sequence if it is still open. A shared one stays open for the next process."""
        if self._state.needs_ending():
            self.end()
        self._state.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._state.end_in_background()  # A stuck step must not hold the exception up.

    def _refresh_before_start(self, deadline: Deadline) -> None:
        """A step that is not waited for cannot be sent again without overtaking the next."""
        if not self._state.started:
            self._target.describe(deadline)

    def _step(
        self,
        inputs: Step,
        options: InferOptions,
        deadline: Deadline,
        send: Callable[[Request, bytes], T],
        *,
        streamed: bool = False,
    ) -> T:
        self._state.check()
        if isinstance(inputs, ModelLease):
            inputs._session.check("lease")
            if (
                inputs._session is not self._state.session
                or inputs._blueprint.model != self._target.model
            ):
                raise invalid("a step's lease must be of the sequence's client, model and version")
            request = inputs._prepare(None, options, deadline)
            return send(request, request.finish(options))

        def attempt(info: ModelInfo) -> T:
            request = self._target.stage(info, inputs, options, deadline, streamed=streamed)
            return send(request, request.finish(options))

        check_keys(options, INFER_KEYS)
        return self._target.with_fresh_info(attempt, deadline)

    def _submit(
        self, request: Request, extra: bytes, end: bool, deadline: Deadline
    ) -> Future[Result]:
        with self._order, self._state.advance(end) as (fields, on_error):
            self._is_pipelined = True
            return request.submit(extra + fields, deadline, on_error=on_error)
