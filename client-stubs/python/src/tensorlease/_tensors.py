"""A caller's inputs, checked against the model, and the pieces of a request that name them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorlease._catalog import ModelInfo, ModelName, Plan, Room, TensorSpec, unknown_tensor
from tensorlease._convert import as_numbers, as_strings
from tensorlease._datatypes import BYTE, STRINGS, WIRE_TYPES, Array, Shape, encode_strings
from tensorlease._device_array import DeviceArray, copy_to_host, from_gpu
from tensorlease._errors import invalid, mismatch
from tensorlease._pool import Pool
from tensorlease._region import Hold
from tensorlease.v1 import tensorlease_pb2 as pb


class Input:
    """A value that can become one of a model's inputs with nothing lost."""

    __slots__ = ("byte_size", "data", "dtype", "shape", "spec")

    def __init__(self, info: ModelInfo, name: str, value: Any, cuda_stream: int) -> None:
        self.spec = spec = input_spec(info, name)
        self.dtype = spec.dtype
        """That of `data` once it is copied: bytes, for strings."""
        self.data: Array | DeviceArray
        if spec.dtype is STRINGS:
            strings = as_strings(value)
            self.dtype, self.data = BYTE, encode_strings(name, strings)
            self.shape: Shape = strings.shape
            self.byte_size: int = self.data.nbytes
        else:
            if type(value) is np.ndarray and value.dtype == spec.dtype:
                self.data = value
            else:
                on_gpu = from_gpu(name, value, spec.dtype, cuda_stream)
                self.data = on_gpu or as_numbers(name, value, spec.dtype)
            self.shape = self.data.shape
            self.byte_size = self.data.nbytes // self.data.dtype.itemsize * spec.dtype.itemsize
        if not self.shape:
            self.shape = (1,) * len(spec.shape)  # Triton has no tensors without dimensions.
        if self.shape != spec.shape:
            check_shape(spec, self.shape)

    def encode_inline(self) -> bytes:
        return encode_input(self.spec, self.shape, np.asarray(self.data, self.dtype).tobytes())

    def detach(self) -> None:
        """Reads the value now, since it is about to be overwritten."""
        self.data = copy_to_host(self.data)

    def borrow(self, pool: Pool) -> tuple[Hold, bytes] | None:
        """Names the value where it lies, if that is in one of the session's leases."""
        usable = self.byte_size and self.data.dtype == self.dtype
        if not usable or (found := pool.locate(self.data)) is None:
            return None
        hold, offset = found
        if hold.region.private is not None:
            return None
        room = pb.Slice(lease_id=hold.region.id, offset=offset, byte_size=self.byte_size)
        return hold, encode_input(self.spec, self.shape, room)


def input_spec(info: ModelInfo, name: str) -> TensorSpec:
    if (spec := info.inputs.get(name)) is None:
        raise unknown_tensor(info.name, "input", name, info.inputs)
    return spec


def check_shape(spec: TensorSpec, shape: Shape) -> None:
    if len(shape) == len(spec.shape):
        for wanted, size in zip(spec.shape, shape, strict=True):
            if wanted not in (-1, size):
                break
        else:
            return
    raise mismatch(spec.name, f"must have shape {list(spec.shape)}, but got {list(shape)}")


def check_is_mapping(inputs: object) -> None:
    if not isinstance(inputs, dict | Mapping):
        raise invalid(f"inputs must be a dict of arrays by name, not {type(inputs).__name__}")


def slice_of(room: Room, holds: Sequence[Hold]) -> pb.Slice:
    lease_id = holds[room.part].region.id
    return pb.Slice(lease_id=lease_id, offset=room.offset, byte_size=room.byte_size)


def encode_input(spec: TensorSpec, shape: Shape, content: pb.Slice | bytes) -> bytes:
    request = pb.InferRequest()
    tensor = request.inputs.add(name=spec.name, datatype=WIRE_TYPES[spec.datatype], shape=shape)
    if isinstance(content, bytes):
        tensor.data = content
    else:
        tensor.slice.CopyFrom(content)
    return request.SerializeToString()


def encode_outputs(
    plan: Plan,
    holds: Sequence[Hold],
    classification: Mapping[str, int],
    out: Mapping[str, pb.Slice],
) -> bytes:
    """Asks for a plan's outputs. With no holds, those that are not in `out` come inline."""
    request = pb.InferRequest()
    for name in plan.output_names:
        room = plan.outputs.get(name) if holds else None
        request.outputs.add(
            name=name,
            slice=slice_of(room, holds) if room else out.get(name),
            classification=classification.get(name, 0),
        )
    return request.SerializeToString()


def encode_model(model: ModelName, info: ModelInfo) -> bytes:
    request = pb.InferRequest(model=model.name, version=model.version, model_revision=info.revision)
    return request.SerializeToString()
