"""Maps Triton's types to NumPy's, and encodes strings."""

from __future__ import annotations

import functools
import importlib
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorlease._errors import Reason, failure, mismatch
from tensorlease.v1 import tensorlease_pb2 as pb

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

BYTE = np.dtype("u1")
STRINGS = np.dtype(object)
BFLOAT16_BITS = np.dtype([("bfloat16", "<u2")])
"""BF16 without ml_dtypes. It is a record so that the bits cannot be mistaken for numbers."""

_CODES = {
    "BOOL": "?",
    "UINT8": "u1",
    "UINT16": "<u2",
    "UINT32": "<u4",
    "UINT64": "<u8",
    "INT8": "i1",
    "INT16": "<i2",
    "INT32": "<i4",
    "INT64": "<i8",
    "FP16": "<f2",
    "FP32": "<f4",
    "FP64": "<f8",
    "BYTES": "O",
}
WIRE_TYPES: dict[str, pb.DataType] = {
    name: getattr(pb, f"DATA_TYPE_{name}") for name in [*_CODES, "BF16"]
}
TYPE_NAMES = {wire: name for name, wire in WIRE_TYPES.items()}

_PREFIX_BYTES = 4


@functools.cache
def dtype_of(datatype: str) -> DType:
    if datatype != "BF16":
        return np.dtype(_CODES[datatype])
    try:
        dtype: DType = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        return BFLOAT16_BITS
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and (dtype == BFLOAT16_BITS or dtype.name == "bfloat16")


def byte_size_of(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


def as_shape(name: str, dimensions: int | Iterable[int]) -> Shape:
    """Checks a caller's shape."""
    try:
        given = dimensions if isinstance(dimensions, Iterable) else [dimensions]
        shape = tuple(map(operator.index, given))
    except TypeError:
        shape = (-1,)
    if not all(0 <= size < 1 << 63 for size in shape):
        raise mismatch(name, f"needs a shape of whole numbers from 0 up, not {dimensions!r}")
    return shape


def encode_strings(name: str, strings: Array) -> Array:
    """Each element as its length and its bytes. Text is written as UTF-8."""
    pieces = []
    for element in strings.ravel().tolist():
        if isinstance(element, str):
            try:
                data = element.encode()
            except UnicodeEncodeError as error:
                raise mismatch(name, f"has text that is not valid Unicode: {error}") from None
        elif isinstance(element, bytes | bytearray | memoryview):
            data = bytes(element)
        else:
            found = type(element).__name__
            raise mismatch(name, f"is BYTES and takes str or bytes elements, but got {found}")
        pieces += [len(data).to_bytes(_PREFIX_BYTES, "little"), data]
    return np.frombuffer(b"".join(pieces), BYTE)


def decode_strings(name: str, data: bytes, shape: Shape) -> Array:
    strings = np.empty(math.prod(shape), STRINGS)
    end = 0
    for index in range(strings.size):
        start = end + _PREFIX_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            message = f"output {name!r} has a bad length prefix at element {index}"
            raise failure(Reason.TENSOR_MISMATCH, message, tensor=name)
        strings[index] = data[start:end]
    return strings.reshape(shape)
