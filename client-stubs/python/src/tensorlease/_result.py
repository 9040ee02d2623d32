"""The result of a request, and how it is decoded from the daemon's response."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorlease._datatypes import BYTE, STRINGS, TYPE_NAMES, decode_strings, dtype_of
from tensorlease._errors import Error, Outcome
from tensorlease._lease_cache import LeaseCache
from tensorlease._model_info import ModelMemo
from tensorlease._options import Parameter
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
        if given := response.parameters:
            for name, value in given.items():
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
        response = pb.InferResponse.FromString(encoded)
        if (memo := self._memo) is not None:
            # Shrink by halves, so that a few small responses do not discard the room.
            memo.output_room = max(response.output_room_wanted, memo.output_room // 2)
        self.latest = self.result_of(response)
        return self.latest

    def result_of(self, response: pb.InferResponse) -> Result:
        outputs = {}
        try:
            for output in response.outputs[:]:
                outputs[output.name] = self._array(output)
        except Error as error:
            error.outcome = Outcome.RAN
            raise
        return Result(response, outputs)

    def _array(self, output: pb.Tensor) -> Any:
        dtype, shape = dtype_of(TYPE_NAMES[output.datatype]), tuple(output.shape[:])
        if (data := output.data) or not (lease_id := (at := output.slice).lease_id):
            if dtype is STRINGS:
                return decode_strings(output.name, data, shape)
            return np.ndarray(shape, dtype, data).copy()
        for hold in self._holds:
            if (region := hold.region).id == lease_id:
                break
        if dtype is STRINGS:
            data = region.read(at.offset, (at.byte_size,), BYTE).tobytes()
            return decode_strings(output.name, data, shape)
        in_place = hold in self._viewed or region.gpu is not None
        if in_place or (at.byte_size >= _LEAST_LENT_BYTES and self._cache.lend(region)):
            return hold.view(at.offset, shape, dtype)
        return region.read(at.offset, shape, dtype)
