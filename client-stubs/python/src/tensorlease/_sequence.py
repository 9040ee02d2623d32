"""A run of requests to a stateful model."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tensorlease._catalog import ModelInfo
from tensorlease._errors import Error, Reason, invalid
from tensorlease._future import Future
from tensorlease._model_lease import ModelLease
from tensorlease._options import INFER_KEYS, InferOptions, check_keys, whole_number
from tensorlease._request import Request
from tensorlease._result import Result
from tensorlease._steps import EARLIER_STEP, Steps
from tensorlease._stream import Stream
from tensorlease._target import Target
from tensorlease._waiting import Deadline, about_to_block, deadline_after
from tensorlease.v1 import tensorlease_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")
Step = Mapping[str, Any] | ModelLease

_handles = itertools.count(1)


class Sequence:
    """Steps that a stateful model runs in order, from `model.sequence`.

    A step's inputs are arrays, as for `model.infer`, or a filled `ModelLease`. If one does not
    run, those after it fail with SEQUENCE_STEP_MISSED, unless its caller was told first.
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
            key = pb.Sequence(id=whole_number("a sequence's id", id, 1, bits=64), shared=shared)
        self._target = target
        self._steps = Steps(target.link, target.model.name, key, started=not start)
        self._lane = self._steps.session.lane
        when_dropped = weakref.finalize(self, self._lane.soon, self._steps.close)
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
        run = functools.partial(self._steps.run, end=end, deadline=deadline)
        try:
            with self._steps.calling():
                return self._step(inputs, options, deadline, run)
        except BaseException:
            if isinstance(inputs, ModelLease):
                inputs._shield_abandoned_request()
            raise

    def submit(
        self,
        inputs: Step,
        *,
        end: bool = False,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> concurrent.futures.Future[Result]:
        """As `infer`, but returns once the step is sent. Steps run in the order of these calls."""
        deadline = deadline_after(timeout)
        try:
            with self._steps.calling():
                return self._submit(inputs, end, deadline, options, is_awaited=False)
        except Error as error:
            if error.reason != Reason.SEQUENCE_STEP_MISSED:
                raise
            # Whether we or the daemon knew first is chance, so it must make no difference.
            missed: Future[Result] = Future()
            missed.resolve(error.with_traceback(None))
            return missed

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
        with self._steps.calling():
            return self._stream(inputs, end, deadline, options)

    def end(self, timeout: float | None = None) -> None:
        """Ends the sequence, a shared one too, with a last step of zeros that the daemon sends."""
        deadline = deadline_after(timeout)
        if self._steps.is_open():
            about_to_block()
            self._steps.end(deadline)
        self._steps.close()

    def close(self) -> None:
        """Ends the sequence if it is still open. A shared one stays open for the next process.

        It waits for that, unless a step has timed out or been cancelled.
        """
        try:
            if self._should_wait_for_end():
                self._lane.wait(self._steps.when_answered(or_held_up=True), None, EARLIER_STEP)
            if self._should_wait_for_end():
                self.end()
        finally:
            self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._steps.close()  # A stuck step must not hold the exception up.

    def _should_wait_for_end(self) -> bool:
        steps = self._steps
        return steps.needs_ending() and not (steps.is_held_up() or self._lane.is_own_thread())

    def _submit(
        self,
        inputs: Step,
        end: bool,
        deadline: Deadline,
        options: InferOptions,
        *,
        is_awaited: bool,
    ) -> Future[Result]:
        submit = functools.partial(
            self._steps.submit, end=end, deadline=deadline, is_awaited=is_awaited
        )
        self._refresh_before_start(deadline)
        return self._step(inputs, options, deadline, submit)

    def _stream(
        self, inputs: Mapping[str, Any], end: bool, deadline: Deadline, options: InferOptions
    ) -> Stream:
        start = functools.partial(self._steps.stream, end=end, deadline=deadline)
        self._refresh_before_start(deadline)
        return self._step(inputs, options, deadline, start, streamed=True)

    def _refresh_before_start(self, deadline: Deadline) -> None:
        """A step that is not waited for cannot be sent again without overtaking the next."""
        if not self._steps.started:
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
        self._steps.check()
        if isinstance(inputs, ModelLease):
            inputs._session.check("lease")
            if (
                inputs._session is not self._steps.session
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
