"""A model, and the ways to run it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from tensorlease._deadline import deadline_after
from tensorlease._lease_plan import take_memory
from tensorlease._model_handle import ModelHandle
from tensorlease._model_info import ModelInfo
from tensorlease._model_lease import ModelLease
from tensorlease._options import InferOptions, LayoutOptions, wait_limit_of
from tensorlease._request import Request
from tensorlease._request_builder import send_arrays
from tensorlease._result import Result
from tensorlease._ring import Ring
from tensorlease._sequence import Sequence
from tensorlease._stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Model:
    """A model in Triton, from `client.model`. It is safe from many threads, and across a fork."""

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle
        self.name = handle.name.name
        self.version = handle.name.version
        """Empty if Triton picks."""

    def describe(self, *, timeout: float | None = None) -> ModelInfo:
        """The model's tensors and traits, as they are now."""
        return self._handle.describe(deadline_after(timeout))[0]

    def config(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The model's whole configuration, in the form that `client.load_model` takes."""
        config: dict[str, Any] = json.loads(self._handle.describe(deadline_after(timeout))[1])
        return config

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Result:
        """Runs the model on arrays, lists or tensors. The outputs are the caller's for good."""
        deadline = deadline_after(timeout)
        return send_arrays(self._handle, inputs, options, deadline, Request.run)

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
        deadline = deadline_after(timeout)
        return send_arrays(self._handle, inputs, options, deadline, Request.submit)

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Stream:
        """Runs a decoupled model, which answers any number of times. `timeout` is for them all."""
        deadline = deadline_after(timeout)
        return send_arrays(self._handle, inputs, options, deadline, Stream, streamed=True)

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
        limit = wait_limit_of(timeout, wait)
        return ModelLease(self._handle, take_memory(self._handle, options, limit))

    def ring(
        self,
        size: int,
        *,
        wait: float | None = None,
        timeout: float | None = None,
        **options: Unpack[LayoutOptions],
    ) -> Ring:
        """Leases `size` layouts that take turns. `wait` is for them all."""
        return Ring(self._handle, size, options, wait_limit_of(timeout, wait))

    def sequence(
        self, id: int | str | None = None, *, shared: bool = False, start: bool = True
    ) -> Sequence:
        """Begins a sequence, which the daemon ends if this process does not.

        A shared one belongs to the user instead. Other processes continue it with `start=False`.
        """
        return Sequence(self._handle, id, shared, start)

    def __repr__(self) -> str:
        return f"<model {self.name!r}{f' version {self.version}' if self.version else ''}>"
