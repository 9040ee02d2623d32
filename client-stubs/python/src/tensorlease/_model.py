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
    """A model in Triton, from `client.model`. It is thread-safe, and works after a fork."""

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle
        self.name = handle.name.name
        self.version = handle.name.version
        """Empty if Triton chooses the version."""

    def describe(self, *, timeout: float | None = None) -> ModelInfo:
        """Asks for the model's current inputs, outputs and properties."""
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
        """Runs the model, and returns outputs that the caller may keep.

        Inputs are NumPy arrays, lists, scalars or torch tensors. A GPU array must be contiguous and
        of the model's exact type. NumPy's `S` and `U` arrays drop trailing NULs, so pass such
        strings as a list. BF16 is `ml_dtypes.bfloat16` if that package is installed, and otherwise
        the record type `[("bfloat16", "<u2")]`.

        Inputs of over 4,096 bytes in total are copied to a cached lease, unless they are in a lease
        already. Large outputs use that lease too, once a response has shown their size. Until then
        they come in the response, which is slower and holds up to 2 GiB. Give `shapes` or
        `byte_sizes` to avoid that. If there is no room for the lease, inputs of up to 63 MiB go in
        the request, and larger ones wait for the leases of this client's earlier requests.

        Outputs of 1 MiB or more are views of the lease. Once results hold four leases, further
        outputs are copies, so that a list of results cannot fill /dev/shm. GPU outputs are always
        views.
        """
        deadline = deadline_after(timeout)
        return send_arrays(self._handle, inputs, options, deadline, Request.run)

    def submit(
        self,
        inputs: Mapping[str, Any],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Future[Result]:
        """As `infer`, but returns a future. Cancelling the future cancels the request.

        An input in a lease is not copied, so do not change it until the future is done. Callbacks
        run on the client's only thread: keep them short, and do not wait for a future in them.
        Beyond 3,072 open requests to a model, more are queued in the client. This method blocks
        while it waits for a lease, or for the daemon to restart.

        If a reload changes an input's type, `infer` converts again, but the first future or stream
        may fail with TENSOR_MISMATCH.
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
        """Runs a decoupled model, and iterates over its responses. `timeout` covers them all."""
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

        If memory is short, it waits up to `wait` seconds, and then raises OUT_OF_MEMORY.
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
        """Makes `size` leases to use in rotation. `wait` covers them all."""
        return Ring(self._handle, size, options, wait_limit_of(timeout, wait))

    def sequence(
        self, id: int | str | None = None, *, shared: bool = False, start: bool = True
    ) -> Sequence:
        """Begins a sequence, which the daemon ends if this process does not.

        A shared sequence belongs to the user instead, and needs an `id`. Other processes continue
        it with `start=False`. With `start=True` it restarts if it is open.
        """
        return Sequence(self._handle, id, shared, start)

    def __repr__(self) -> str:
        return f"<model {self.name!r}{f' version {self.version}' if self.version else ''}>"
