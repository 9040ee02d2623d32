"""A model's answer, and how it is made from the daemon's reply."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorlease._datatypes import BYTE, STRINGS, TYPE_NAMES, DType, Shape, decode_strings, dtype_of
from tensorlease._errors import Error, Outcome
from tensorlease._lease_cache import LeaseCache
from tensorlease._model_info import ModelMemo
from tensorlease._options import Parameter
from tensorlease._region import Hold
from tensorlease.v1 import tensorlease_pb2 as pb

_LEAST_LENT_BYTES = 1 << 20
"""A smaller output is copied out, so that keeping it does not keep a whole lease."""

_Output = tuple[str, DType, Shape, int, int, int, bytes]
"""Its name, type and shape; its slice's lease, offset and byte size; and its inline bytes."""


class _Reply(NamedTuple):
    model: str
    version: str
    id: str
    parameters: dict[str, Parameter]
    outputs: list[_Output]
    output_room_wanted: int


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
        self.parameters = reply.parameters
        """From the model."""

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

    __slots__ = ("_cache", "_holds", "_memo", "_viewed", "latest")

    def __init__(
        self,
        cache: LeaseCache,
        holds: tuple[Hold, ...] = (),
        viewed: tuple[Hold, ...] = (),
        memo: ModelMemo | None = None,
    ) -> None:
        """Outputs in the `viewed` holds, which are the caller's, are never copied."""
        self._cache = cache
        self._holds = holds
        self._viewed = viewed
        self._memo = memo
        self.latest: Result | None = None

    def decode(self, encoded: bytes) -> Result:
        reply = _unpack(pb.InferResponse.FromString(encoded))
        if (memo := self._memo) is not None:
            # Halving keeps the room through a few small replies, and then lets it go.
            memo.output_room = max(reply.output_room_wanted, memo.output_room // 2)
        self.latest = self._result(reply)
        return self.latest

    def decode_streamed(self, encoded: bytes) -> Result:
        return self._result(_unpack(pb.InferStreamResponse.FromString(encoded).response))

    def _result(self, reply: _Reply) -> Result:
        outputs = {}
        try:
            for output in reply.outputs:
                outputs[output[0]] = self._array(output)
        except Error as error:
            error.outcome = Outcome.RAN
            raise
        return Result(reply, outputs)

    def _array(self, output: _Output) -> Any:
        name, dtype, shape, lease_id, offset, byte_size, data = output
        for hold in self._holds:
            if (region := hold.region).id == lease_id:
                break
        else:
            if dtype is STRINGS:
                return decode_strings(name, data, shape)
            return np.ndarray(shape, dtype, data).copy()
        if dtype is STRINGS:
            return decode_strings(name, region.read(offset, (byte_size,), BYTE).tobytes(), shape)
        in_place = hold in self._viewed or region.gpu is not None
        if in_place or (byte_size >= _LEAST_LENT_BYTES and self._cache.lend(region)):
            return hold.view(offset, shape, dtype)
        return region.read(offset, shape, dtype)


def _unpack(response: pb.InferResponse) -> _Reply:
    parameters, outputs = {}, []
    for name in (given := response.parameters):
        parameters[name] = getattr(given[name], given[name].WhichOneof("value") or "string_value")
    for output in response.outputs[:]:
        dtype, shape = dtype_of(TYPE_NAMES[output.datatype]), tuple(output.shape[:])
        if data := output.data:
            outputs.append((output.name, dtype, shape, 0, 0, 0, data))
        else:
            at = output.slice
            outputs.append((output.name, dtype, shape, at.lease_id, at.offset, at.byte_size, data))
    room = response.output_room_wanted
    return _Reply(response.model, response.version, response.id, parameters, outputs, room)
