"""A model, and the ways to run it."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from tensorlease._catalog import ModelInfo
from tensorlease._model_lease import Blueprint, ModelLease
from tensorlease._options import (
    INFER_KEYS,
    LAYOUT_KEYS,
    InferOptions,
    LayoutOptions,
    check_keys,
    patience_of,
    whole_number,
)
from tensorlease._result import Result
from tensorlease._ring import Ring
from tensorlease._sequence import Sequence
from tensorlease._stream import Stream
from tensorlease._target import Target, for_changed_model
from tensorlease._waiting import Deadline, deadline_after

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

_LAYOUT_TRUSTED_SECONDS = 1.0
"""A caller who finds a lease's views unfit sends nothing, so no error tells us of a reload."""


class Model:
    """A model in Triton, from `client.model`. It is safe from many threads, and across a fork."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.name = target.model.name
        self.version = target.model.version
        """Empty if Triton picks."""

    def describe(self, *, timeout: float | None = None) -> ModelInfo:
        """The model's tensors and traits, as they are now."""
        return self._target.describe(deadline_after(timeout))[0]

    def config(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The model's whole configuration, in the form that `client.load_model` takes."""
        config: dict[str, Any] = json.loads(self._target.describe(deadline_after(timeout))[1])
        return config

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Result:
        """Runs the model on arrays, lists or tensors. The outputs are the caller's for good."""
        if options:
            check_keys(options, INFER_KEYS)
        deadline = deadline_after(timeout)

        def attempt(info: ModelInfo) -> Result:
            request = self._target.stage(info, inputs, options, deadline)
            try:
                return request.run(request.finish(options), deadline)
            finally:
                del request  # As in `Request.run`.

        return self._target.with_fresh_info(attempt, deadline)

    def submit(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Future[Result]:
        """As `infer`, but returns once the request is sent. Cancelling the future cancels it.

        An input that lies in a lease is not copied, so leave it alone until the future is done.
        """
        check_keys(options, INFER_KEYS)
        deadline = deadline_after(timeout)

        def attempt(info: ModelInfo) -> Future[Result]:
            request = self._target.stage(info, inputs, options, deadline)
            retry = functools.partial(for_changed_model, request, options)
            return request.submit(request.finish(options), deadline, on_end=retry)

        return self._target.with_fresh_info(attempt, deadline)

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Stream:
        """Runs a decoupled model, which answers any number of times. `timeout` is for them all."""
        check_keys(options, INFER_KEYS)
        deadline = deadline_after(timeout)
        # A stream is not sent twice, so it starts from a fresh description.
        info = self._target.describe(deadline)[0]
        request = self._target.stage(info, inputs, options, deadline, streamed=True)
        return Stream(request, request.finish(options), deadline)

    def lease(
        self,
        *,
        wait: float | None = None,
        timeout: float | None = None,
        **options: Unpack[LayoutOptions],
    ) -> ModelLease:
        """Leases memory for the largest request that will be made, to fill and run in place.

        If there is no room, it waits up to `wait` seconds for some.
        """
        patience = patience_of(timeout, wait)

        def build(blueprint: Blueprint) -> ModelLease:
            return ModelLease(blueprint, blueprint.take_memory(patience))

        return self._lay_out(options, patience.deadline, build)

    def ring(
        self,
        size: int,
        *,
        wait: float | None = None,
        timeout: float | None = None,
        **options: Unpack[LayoutOptions],
    ) -> Ring:
        """Leases `size` layouts that take turns. `wait` is for them all."""
        size = whole_number("a ring's size", size, 1, bits=16)
        patience = patience_of(timeout, wait)
        build = functools.partial(Ring, size=size, patience=patience)
        return self._lay_out(options, patience.deadline, build)

    def sequence(
        self, id: int | str | None = None, *, shared: bool = False, start: bool = True
    ) -> Sequence:
        """Begins a sequence, which the daemon ends if this process does not.

        A shared one belongs to the user instead. Other processes continue it with `start=False`.
        """
        return Sequence(self._target, id, shared, start)

    def __repr__(self) -> str:
        return f"<model {self.name!r}{f' version {self.version}' if self.version else ''}>"

    def _lay_out(
        self, options: LayoutOptions, deadline: Deadline, build: Callable[[Blueprint], T]
    ) -> T:
        check_keys(options, LAYOUT_KEYS)
        target = self._target
        target.link.catalog.expire(target.model, _LAYOUT_TRUSTED_SECONDS)
        return target.with_fresh_info(
            lambda info: build(Blueprint.draw(target.link, target.model, info, options, deadline)),
            deadline,
        )
