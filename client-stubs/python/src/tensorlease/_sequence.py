"""A sequence of requests to a stateful model."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tensorlease._deadline import NEVER, Deadline, deadline_after
from tensorlease._errors import Error, Reason, invalid
from tensorlease._future import Future
from tensorlease._model_handle import ModelHandle
from tensorlease._model_lease import ModelLease
from tensorlease._options import InferOptions, whole_number
from tensorlease._request import Request
from tensorlease._request_builder import send_arrays
from tensorlease._result import Result
from tensorlease._sequence_progress import EARLIER_STEP, SequenceProgress
from tensorlease._stream import Stream
from tensorlease.v1 import tensorlease_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")
Step = Mapping[str, Any] | ModelLease

_handles = itertools.count(1)


class Sequence:
    """Steps that a stateful model runs in order, from `model.sequence`.

    A step's inputs are arrays, as for `model.infer`, or a filled `ModelLease`. If a step does not
    run, later ones fail with SEQUENCE_STEP_MISSED: close the sequence and begin another. You may
    retry a step only if the call itself raised with the outcome NOT_RUN, and no other thread or
    task was sending a step meanwhile.
    """

    def __init__(self, model: ModelHandle, id: int | str | None, shared: bool, start: bool) -> None:
        if shared and id is None:
            raise invalid("a shared sequence needs an id, by which other processes name it")
        if not start and not shared:
            raise invalid("start=False continues a shared sequence, so it needs shared=True")
        if id is None:
            key = pb.Sequence(handle=next(_handles))
        elif isinstance(id, str):
            if id.encode(errors="replace").decode() != id:
                raise invalid(f"a sequence's id must be valid Unicode, not {id!r}")
            key = pb.Sequence(text_id=id, shared=shared)
        else:
            key = pb.Sequence(id=whole_number("a sequence's id", id, 1, bits=64), shared=shared)
        self._model = model
        self._steps = SequenceProgress(model, key, is_continued=not start)
        self._connection = self._steps.session.connection
        when_dropped = weakref.finalize(self, self._connection.soon, self._steps.close)
        when_dropped.atexit = False

    def infer(
        self,
        inputs: Step,
        *,
        end: bool = False,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Result:
        """Runs the next step. With `end`, it is the last."""
        deadline = deadline_after(timeout)
        run = functools.partial(self._steps.run, end=end)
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
        submit = functools.partial(self._steps.submit, end=end, is_awaited=False)
        try:
            with self._steps.calling():
                return self._step(inputs, options, deadline, submit)
        except Error as error:
            if error.reason != Reason.SEQUENCE_STEP_MISSED:
                raise
            # Either we or the daemon may detect this first, so report it the same way.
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
        """Runs the next step of a model that is both stateful and decoupled."""
        deadline = deadline_after(timeout)
        start = functools.partial(self._steps.stream, end=end)
        with self._steps.calling():
            return self._step(inputs, options, deadline, start, streamed=True)

    def end(self, timeout: float | None = None) -> None:
        """Ends the sequence, even a shared one. The daemon sends a last step of zeros."""
        deadline = deadline_after(timeout)
        if self._steps.is_open():
            self._steps.end(deadline)
        self._steps.close()

    def close(self) -> None:
        """Ends the sequence if it is still open. A shared one stays open for the next process.

        It waits for that, unless a step has timed out or been cancelled.
        """
        try:
            if self._should_wait_for_end():
                answered = self._steps.when_answered(or_held_up=True)
                self._connection.wait(answered, NEVER, EARLIER_STEP)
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
        return steps.needs_ending() and not (steps.is_held_up() or self._connection.is_own_thread())

    def _step(
        self,
        inputs: Step,
        options: InferOptions,
        deadline: Deadline,
        send: Callable[[Request, Deadline], T],
        *,
        streamed: bool = False,
    ) -> T:
        self._steps.check()
        if isinstance(inputs, ModelLease):
            self._check_lease(inputs)
            return send(inputs._prepare(None, options, deadline), deadline)
        return send_arrays(self._model, inputs, options, deadline, send, streamed=streamed)

    def _check_lease(self, lease: ModelLease) -> None:
        lease._session.check("lease")
        if lease._session is not self._steps.session or lease._model.name != self._model.name:
            raise invalid("a step's lease must be of the sequence's client, model and version")
