"""Tracks the state of a sequence, and sends its steps in order.

A step may run only if all earlier ones did. If we do not yet know that the previous step ran, the
request names it, so that the daemon can check. Once we know that a step did not run, we refuse
later ones ourselves. The exception is a step whose caller got the error before any later step
began: that one may be retried.

A blocking step uses its own socket only if all earlier steps are known to have run. Other steps use
the shared socket, which keeps them in order.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TypeVar

from tensorlease._deadline import NEVER, Deadline
from tensorlease._errors import Error, Outcome, Reason, failure
from tensorlease._future import Future
from tensorlease._locking import locked
from tensorlease._model_handle import ModelHandle
from tensorlease._pending import PendingRequest
from tensorlease._request import Request
from tensorlease._result import Result
from tensorlease._stream import Stream
from tensorlease.v1 import tensorlease_pb2 as pb

T = TypeVar("T")

EARLIER_STEP = "an earlier step of the sequence"


@dataclasses.dataclass(slots=True)
class _Step:
    pending: PendingRequest
    end: bool
    caller: object = None
    """Whoever waits for it, if no one else was taking a step."""
    previous: int = 0


class SequenceProgress:
    """This is separate from `Sequence`, so that it can end one that was dropped."""

    def __init__(self, model: ModelHandle, key: pb.Sequence, *, is_continued: bool) -> None:
        self.model = model.name.name
        self.key = key
        self.session = model.client.session()
        self.session.add_sequence(self)
        self._client = model.client
        self._lock = threading.RLock()
        self._may_have_run = is_continued
        self._is_closed = self._owes_end = self._is_ended = False
        self._last_step = 0
        """The number of the latest step that was sent as the end."""
        self._missed = ""
        """Why a step did not run, once later ones must fail."""
        self._unanswered: OrderedDict[int, _Step] = OrderedDict()
        self._blocking: _Step | None = None
        self._in_doubt = 0
        """The number of the latest step, unless it is known to have run."""
        self._was_given_up = False
        """Whether a step timed out or was cancelled, and none has succeeded since."""
        self._callers: set[object] = set()
        self._lone_caller: object = None
        self._watchers: dict[Future[None], Callable[[], bool]] = {}

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Wraps every method call that sends a step."""
        caller = object()
        try:
            self._callers.add(caller)
            self._lone_caller = caller if len(self._callers) == 1 else None
            yield
        except Exception as error:
            has_not_run = getattr(error, "outcome", Outcome.NOT_RUN) == Outcome.NOT_RUN
            if has_not_run and self._lone_caller is not caller and not self._is_over():
                self.miss(str(error))
            raise
        finally:
            self._lone_caller = None
            self._callers.discard(caller)

    def miss(self, why: str) -> None:
        self._missed = self._missed or why

    def check(self) -> None:
        """Raises unless another step can be taken."""
        self._check_session()
        if self._missed:
            raise failure(
                Reason.SEQUENCE_STEP_MISSED,
                "an earlier step of this sequence did not run, so no later one can. Close it and "
                f"begin another. The cause: {self._missed}",
            )
        if self._is_over():
            message = "this sequence has ended. Begin another with model.sequence()."
            raise failure(Reason.SEQUENCE_NOT_STARTED, message)

    def run(self, request: Request, deadline: Deadline, *, end: bool) -> Result:
        step = _Step(request.new_pending(), end, self._lone_caller)
        try:
            if (fields := self._begin_blocking(step)) is not None:
                result = request.with_fields(fields).run(deadline, step.pending)
                self._finish(step, None)
                return result
        except BaseException as error:
            self._finish(step, error)
            raise
        future = self.submit(request, deadline, end=end, is_awaited=True)
        try:
            return self.session.connection.wait(future, NEVER, "a step of a sequence")
        finally:
            future.cancel()

    def submit(
        self, request: Request, deadline: Deadline, *, end: bool, is_awaited: bool
    ) -> Future[Result]:
        def send(step: _Step, fields: bytes) -> Future[Result]:
            finish = functools.partial(self._finish, step)
            return request.with_fields(fields).submit(deadline, step.pending, finish)

        step = _Step(request.new_pending(), end, self._lone_caller if is_awaited else None)
        return self._send_in_turn(step, send, deadline)

    def stream(self, request: Request, deadline: Deadline, *, end: bool) -> Stream:
        def send(step: _Step, fields: bytes) -> Stream:
            finish = functools.partial(self._finish, step)
            return Stream(request.with_fields(fields), deadline, step.pending, finish)

        return self._send_in_turn(_Step(request.new_pending(), end), send, deadline)

    def is_open(self) -> bool:
        return self._has_begun() and not self._is_over()

    def needs_ending(self) -> bool:
        return self.is_open() and self._is_usable() and not self.key.shared

    def is_held_up(self) -> bool:
        """Whether ending the sequence would have to wait for an abandoned step."""
        steps = list(self._unanswered.values())
        return self._was_given_up or not all(step.pending.awaited for step in steps)

    def when_answered(self, *, or_held_up: bool) -> Future[None]:
        """A future for the answers to the steps that someone waits for."""
        return self._watch(lambda: (or_held_up and self._was_given_up) or not self._has_awaited())

    def end(self, deadline: Deadline) -> None:
        """Ends the sequence and waits for that. It is ended even if the wait fails."""
        self._check_session()
        self._is_closed, in_order = True, self.is_held_up()
        try:
            self._wait(self.when_answered(or_held_up=False), deadline)
            if self._has_begun():
                self._send_end(deadline, in_order=in_order)
            self._is_ended = True
        finally:
            self.close(even_if_shared=True)

    def close(self, *, even_if_shared: bool = False) -> None:
        """Has the sequence ended in the background, after its steps."""
        self._is_closed = True
        if self._is_usable() and (even_if_shared or not self.key.shared):
            self._owes_end = True
            self._end_if_due()

    def _send_end(self, deadline: Deadline, *, in_order: bool) -> None:
        """That is idempotent, so it is sent again if a daemon goes without answering."""
        while True:
            request = self._end_request(deadline.micros_left())
            try:
                self.session.call(
                    "EndSequence", request, pb.EndSequenceResponse, deadline, in_order=in_order
                )
            except Error as error:
                if (error.reason, error.outcome) != (Reason.DAEMON_UNAVAILABLE, Outcome.UNKNOWN):
                    raise
            else:
                return

    def _has_begun(self) -> bool:
        return bool(self._unanswered) or self._may_have_run

    def _is_over(self) -> bool:
        return self._last_step in self._unanswered or self._is_ended or self._is_closed

    def _check_session(self) -> None:
        if self.session.is_superseded():
            if self._has_begun() and not self.key.shared:
                message = "the daemon was stopped and started, which ended this sequence"
                raise failure(Reason.SEQUENCE_LOST, f"{message}. Begin another.")
            self.session, self._in_doubt = self._client.session(), 0
            self.session.add_sequence(self)
        self.session.check("sequence")

    def _is_usable(self) -> bool:
        session = self.session
        return session.end is None and session.connection.end is None and not session.is_inherited()

    def _has_awaited(self) -> bool:
        return any(
            step.pending.awaited or step is self._blocking for step in self._unanswered.values()
        )

    def _wait(self, watch: Future[None], deadline: Deadline) -> None:
        try:
            self.session.connection.wait(watch, deadline, EARLIER_STEP)
        finally:
            watch.cancel()

    @locked
    def _watch(self, condition: Callable[[], bool]) -> Future[None]:
        future: Future[None] = Future()
        self._watchers[future] = condition
        self._notify()
        return future

    def _notify(self) -> None:
        for future, condition in self._watchers.copy().items():
            if future.done() or condition():
                future.resolve(None)
                self._watchers.pop(future, None)

    @locked
    def _begin_blocking(self, step: _Step) -> bytes | None:
        # A start must not overtake the end of an earlier sequence that had its id.
        is_named_start = not (self.key.handle or self._has_begun())
        may_overtake = is_named_start and not self.session.connection.is_own_thread()
        if self._unanswered or self._in_doubt or may_overtake:
            return None
        self._blocking = step
        return self._begin(step)

    def _send_in_turn(
        self, step: _Step, send: Callable[[_Step, bytes], T], deadline: Deadline
    ) -> T:
        while (sent := self._send_unless_blocked(step, send)) is None:
            self._wait(self._watch(lambda: self._blocking is None), deadline)
        return sent

    @locked
    def _send_unless_blocked(self, step: _Step, send: Callable[[_Step, bytes], T]) -> T | None:
        if self._blocking is not None:
            return None
        try:
            sent = send(step, self._begin(step))
        except BaseException as error:
            step.caller = self._lone_caller
            self._finish(step, error)
            raise
        self._prioritize_oldest()
        return sent

    def _begin(self, step: _Step) -> bytes:
        self.check()
        # An id that the caller chose may be open already, which only a plain start would notice.
        fields = pb.InferRequest(
            sequence=self.key,
            sequence_start_if_closed=bool(self.key.handle),
            sequence_start=not (self.key.handle or self._has_begun()),
            sequence_end=step.end,
            previous_step=self._in_doubt,
        )
        step.previous, step.pending.is_step = self._in_doubt, True
        self._unanswered[step.pending.number] = step
        self._in_doubt = step.pending.number
        self._last_step = step.pending.number if step.end else 0
        return fields.SerializeToString()

    @locked
    def _finish(self, step: _Step, error: BaseException | None) -> None:
        """It is safe to run this again after an interrupt."""
        if step.pending.number in self._unanswered:
            if error is None or isinstance(error, Error):
                self._note(step, error)
            else:
                self._note_unknown(step, was_given_up=True)
            del self._unanswered[step.pending.number]
        if self._blocking is step:
            self._blocking = None
        self._prioritize_oldest()
        self._end_if_due()
        self._notify()

    def _note(self, step: _Step, error: Error | None) -> None:
        if error is None or error.outcome == Outcome.RAN:
            self._may_have_run, self._was_given_up = True, False
            self._is_ended |= step.end
            if self._in_doubt == step.pending.number:
                self._in_doubt = 0
            return
        was_given_up = error.reason in (Reason.TIMEOUT, Reason.CANCELLED)
        if error.outcome == Outcome.UNKNOWN:
            self._note_unknown(step, was_given_up=was_given_up)
            return
        self._was_given_up |= was_given_up
        is_told = step.caller is not None and step.caller is self._lone_caller
        if is_told and error.reason not in (Reason.SEQUENCE_STEP_MISSED, Reason.CANCELLED):
            self._in_doubt = step.previous
        else:
            self.miss(str(error))
            if step.end:
                self.close()

    def _note_unknown(self, step: _Step, *, was_given_up: bool) -> None:
        self._may_have_run = True
        self._was_given_up |= was_given_up
        if step.end:
            self.close()

    def _prioritize_oldest(self) -> None:
        """The calls that fill the connection may be waiting for this sequence's slot."""
        if self._may_have_run and self._unanswered:
            self.session.connection.prioritize(next(iter(self._unanswered.values())).pending.call)

    @locked
    def _end_if_due(self) -> None:
        if self._owes_end and not self._is_ended and not self._has_awaited():
            if self._has_begun() and self._is_usable():
                # The daemon ends it whatever the timeout, so the call need not stay open.
                request = self._end_request(timeout_us=1).SerializeToString()
                self.session.remove_sequence(self)
                with contextlib.suppress(Error):  # Closing the client ends the sequence too.
                    self.session.connection.tell("EndSequence", request)
            self._is_ended = True

    def _end_request(self, timeout_us: int) -> pb.EndSequenceRequest:
        return pb.EndSequenceRequest(
            session=self.session.token,
            model=self.model,
            sequence=self.key,
            timeout_us=timeout_us,
        )
