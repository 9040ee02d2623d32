"""A model's answer, and how it is made from the daemon's reply."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorlease._datatypes import (
    BYTE,
    STRINGS,
    TYPE_NAMES,
    decode_strings,
    dtype_of,
)
from tensorlease._errors import Error, Outcome
from tensorlease._options import Parameter
from tensorlease._pool import Pool
from tensorlease._region import Hold
from tensorlease.v1 import tensorlease_pb2 as pb

_LEAST_LENT_BYTES = 1 << 20
"""A smaller output is copied out, so that keeping it does not keep a whole lease."""


class Result(Mapping[str, Any]):
    """A model's outputs by name: NumPy arrays, or `DeviceArray`s for those in GPU memory.

    A BYTES output is an array of `bytes` objects. An output that the model left out is absent.
    """

    __slots__ = ("_outputs", "id", "model", "parameters", "version")

    def __init__(self, response: pb.InferResponse, outputs: dict[str, Any]) -> None:
        self._outputs = outputs
        self.model = response.model
        self.version = response.version
        """The version that ran."""
        self.id = response.id
        self.parameters: dict[str, Parameter] = {}
        """From the model."""
        for name in (parameters := response.parameters):
            value = parameters[name]
            self.parameters[name] = getattr(value, value.WhichOneof("value") or "string_value")

    def __getitem__(self, name: str) -> Any:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"Result({self._outputs!r})"


class Decoder:
    """Makes the results of one request, which a lease may send many times."""

    __slots__ = ("_holds", "_pool", "_viewed", "latest")

    def __init__(self, pool: Pool, holds: tuple[Hold, ...], viewed: tuple[Hold, ...]) -> None:
        """Outputs in the `viewed` holds, which are the caller's, are never copied."""
        self._pool = pool
        self._holds = holds
        self._viewed = viewed
        self.latest: Result | None = None

    def decode(self, reply: bytes) -> Result:
        self.latest = self._result(pb.InferResponse.FromString(reply))
        return self.latest

    def decode_streamed(self, reply: bytes) -> Result:
        return self._result(pb.InferStreamResponse.FromString(reply).response)

    def _result(self, response: pb.InferResponse) -> Result:
        holds = {hold.region.id: hold for hold in self._holds}
        try:
            if leases := response.leases:
                holds.update(self._adopt(leases))
            outputs = {output.name: self._array(output, holds) for output in response.outputs[:]}
        except Error as error:
            error.outcome = Outcome.RAN
            raise
        return Result(response, outputs)

    def _adopt(self, leases: Iterable[pb.LeaseInfo]) -> dict[int, Hold]:
        holds = {}
        waiting = list(leases)
        try:
            while waiting:
                hold = self._pool.adopt(waiting.pop())
                hold.region.warm_up(hold.region.byte_size)
                hold.region.reusable = False  # The daemon makes a new one for each reply.
                holds[hold.region.id] = hold
        finally:
            for lease in waiting:
                self._pool.release(lease.id)
        return holds

    def _array(self, output: pb.Tensor, holds: dict[int, Hold]) -> Any:
        dtype, shape = dtype_of(TYPE_NAMES[output.datatype]), tuple(output.shape[:])
        room = output.slice
        if (hold := holds.get(room.lease_id)) is None:
            if dtype is STRINGS:
                return decode_strings(output.name, output.data, shape)
            return np.ndarray(shape, dtype, output.data).copy()
        region, offset = hold.region, room.offset
        if dtype is STRINGS:
            data = region.read(offset, (room.byte_size,), BYTE).tobytes()
            return decode_strings(output.name, data, shape)
        in_place = hold in self._viewed or region.gpu is not None
        if in_place or (room.byte_size >= _LEAST_LENT_BYTES and self._pool.lend(region)):
            return hold.view(offset, shape, dtype)
        return region.read(offset, shape, dtype)
