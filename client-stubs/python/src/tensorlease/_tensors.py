"""A caller's inputs, converted to the model's types, and the pieces of a request that name tensors.

A loop names the same tensors in the same places again and again, so the pieces are cached.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorlease._convert import as_numbers, as_strings
from tensorlease._datatypes import BYTE, STRINGS, WIRE_TYPES, Array, Shape, encode_strings
from tensorlease._device_array import DeviceArray, copy_to_host, from_gpu
from tensorlease._errors import invalid, mismatch
from tensorlease._lease_cache import LeaseCache
from tensorlease._model_info import ModelInfo, TensorSpec, unknown_tensor
from tensorlease._region import Hold
from tensorlease.v1 import tensorlease_pb2 as pb

Slice = tuple[int, int, int]
"""A lease's id, an offset and a byte size."""

_MOST_PIECES = 256
"""Pieces name leases, so in a long run most of them are for leases that are gone."""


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
                if on_gpu and spec.is_shape_tensor:
                    self.detach()  # TensorRT takes it only from the host.
            self.shape = self.data.shape
            self.byte_size = self.data.nbytes // self.data.dtype.itemsize * spec.dtype.itemsize
        if not self.shape:
            self.shape = (1,) * len(spec.shape)  # Triton has no tensors without dimensions.

    def encode_inline(self) -> bytes:
        head = _inline_head(self.spec.name, self.spec.datatype, self.shape, self.byte_size)
        return head + np.asarray(self.data, self.dtype).tobytes()

    def detach(self) -> None:
        """Reads the value now, since it is about to be overwritten."""
        self.data = copy_to_host(self.data)

    def borrow(self, cache: LeaseCache) -> tuple[Hold, bytes] | None:
        """Refers to the value in place, if it is in one of the session's leases."""
        if (found := cache.locate(self.data)) is None:
            return None
        hold, offset = found
        if not self.byte_size or self.data.dtype != self.dtype or hold.region.private is not None:
            return None
        room = hold.region.id, offset, self.byte_size
        return hold, encode_input(self.spec.name, self.spec.datatype, self.shape, room)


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
    if not isinstance(inputs, (dict, Mapping)):
        raise invalid(f"inputs must be a dict of arrays by name, not {type(inputs).__name__}")


@functools.lru_cache(_MOST_PIECES)
def encode_input(name: str, datatype: str, shape: Shape, room: Slice) -> bytes:
    tensor = pb.Tensor(name=name, datatype=WIRE_TYPES[datatype], shape=shape, slice=_slice(room))
    return pb.InferRequest(inputs=[tensor]).SerializeToString()


@functools.lru_cache(_MOST_PIECES)
def encode_output(name: str, room: Slice | None, classes: int) -> bytes:
    output = pb.RequestedOutput(
        name=name, slice=_slice(room) if room else None, classification=classes
    )
    return pb.InferRequest(outputs=[output]).SerializeToString()


@functools.lru_cache(_MOST_PIECES)
def encode_output_room(room: Slice) -> bytes:
    return pb.InferRequest(output_room=_slice(room)).SerializeToString()


@functools.lru_cache(_MOST_PIECES)
def _inline_head(name: str, datatype: str, shape: Shape, byte_size: int) -> bytes:
    """All of an inline input but its bytes, which are the last field of its message."""
    request = pb.InferRequest()
    request.inputs.add(name=name, datatype=WIRE_TYPES[datatype], shape=shape, data=bytes(byte_size))
    return request.SerializeToString()[: -byte_size or None]


def _slice(room: Slice) -> pb.Slice:
    return pb.Slice(lease_id=room[0], offset=room[1], byte_size=room[2])
