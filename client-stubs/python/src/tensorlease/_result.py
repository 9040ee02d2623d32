"""A model's answer, and how it is made from the daemon's reply."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorlease._datatypes import (
    BYTE,
    STRINGS,
    TYPE_NAMES,
    DType,
    Shape,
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
_LONGEST_REMEMBERED_REPLY = 512
_MOST_REMEMBERED_REPLIES = 256

_Inline = dict[str, bytes]
"""The bytes of the outputs that lie in no lease, by name."""


class Result(Mapping[str, Any]):
    """A model's outputs by name: NumPy arrays, or `DeviceArray`s for those in GPU memory.

    A BYTES output is an array of `bytes` objects. An output that the model left out is absent.
    """

    __slots__ = ("_outputs", "id", "model", "parameters", "version")

    def __init__(self, reply: _Reply, outputs: dict[str, Any]) -> None:
        self._outputs = outputs
        self.model = reply.model
        self.version = reply.version
        """The version that ran."""
        self.id = reply.id
        self.parameters: dict[str, Parameter] = dict(reply.parameters)
        """From the model."""

    def __getitem__(self, name: str) -> Any:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"Result({self._outputs!r})"


class _Output(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    lease_id: int
    """0 if the bytes came inline."""
    offset: int
    byte_size: int


class _Reply:
    def __init__(self, response: pb.InferResponse) -> None:
        self.model = response.model
        self.version = response.version
        self.id = response.id
        self.leases = list(response.leases)
        self.parameters = {
            name: getattr(value, value.WhichOneof("value") or "string_value")
            for name, value in response.parameters.items()
        }
        self.outputs = [
            _Output(
                tensor.name,
                dtype_of(TYPE_NAMES[tensor.datatype]),
                tuple(tensor.shape),
                tensor.slice.lease_id,
                tensor.slice.offset,
                tensor.slice.byte_size,
            )
            for tensor in response.outputs
        ]


# But for the bytes of inline outputs, a loop gets the same few replies again and again.
_remembered: dict[bytes, _Reply] = {}


def _parse(reply: bytes) -> tuple[_Reply, _Inline]:
    if len(reply) <= _LONGEST_REMEMBERED_REPLY and (known := _remembered.get(reply)):
        return known, {}
    return _split(pb.InferResponse.FromString(reply))


def _split(response: pb.InferResponse) -> tuple[_Reply, _Inline]:
    inline = {}
    for tensor in response.outputs:
        if data := tensor.data:
            inline[tensor.name] = data
            tensor.ClearField("data")
    rest = response.SerializeToString()
    if (parsed := _remembered.get(rest)) is None:
        parsed = _Reply(response)
        if len(_remembered) >= _MOST_REMEMBERED_REPLIES:
            _remembered.clear()
        if len(rest) <= _LONGEST_REMEMBERED_REPLY:
            _remembered[rest] = parsed
    return parsed, inline


class Decoder:
    """Makes the results of one request, which a lease may send many times."""

    __slots__ = ("_holds", "_pool", "_repeatable", "_viewed", "latest")

    def __init__(self, pool: Pool, holds: tuple[Hold, ...], viewed: tuple[Hold, ...]) -> None:
        """Outputs in the `viewed` holds, which are the caller's, are never copied."""
        self._pool = pool
        self._holds = holds
        self._viewed = viewed
        self._repeatable: tuple[bytes, Result] | None = None
        self.latest: Result | None = None

    def decode(self, reply: bytes) -> Result:
        if self._repeatable is not None and self._repeatable[0] == reply:
            self.latest = self._repeatable[1]
            return self.latest
        parsed, inline = _parse(reply)
        self.latest = self._result(parsed, inline)
        if self._viewed and self._is_all_views(parsed):
            self._repeatable = reply, self.latest
        return self.latest

    def decode_streamed(self, reply: bytes) -> Result:
        return self._result(*_split(pb.InferStreamResponse.FromString(reply).response))

    def _is_all_views(self, reply: _Reply) -> bool:
        viewed = {hold.region.id for hold in self._viewed}
        return all(each.lease_id in viewed and each.dtype != STRINGS for each in reply.outputs)

    def _result(self, reply: _Reply, inline: _Inline) -> Result:
        holds = {hold.region.id: hold for hold in self._holds}
        try:
            if reply.leases:
                holds.update(self._adopt(reply.leases))
            outputs = {
                output.name: self._array(output, holds.get(output.lease_id), inline)
                for output in reply.outputs
            }
        except Error as error:
            error.outcome = Outcome.RAN
            raise
        return Result(reply, outputs)

    def _adopt(self, leases: list[pb.LeaseInfo]) -> dict[int, Hold]:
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

    def _array(self, output: _Output, hold: Hold | None, inline: _Inline) -> Any:
        name, dtype, shape, _, offset, byte_size = output
        data = inline.get(name, b"")
        if dtype is STRINGS:
            if hold is not None:
                data = hold.region.read(offset, (byte_size,), BYTE).tobytes()
            return decode_strings(name, data, shape)
        if hold is None:
            return np.ndarray(shape, dtype, data).copy()
        region = hold.region
        in_place = hold in self._viewed or region.gpu is not None
        if in_place or (byte_size >= _LEAST_LENT_BYTES and self._pool.lend(region)):
            return hold.view(offset, shape, dtype)
        return region.read(offset, shape, dtype)
