"""NumPy arrays as the API's tensors, and back."""

import struct

import ml_dtypes
import numpy as np

from tensorlease.v1 import tensorlease_pb2 as pb

DTYPES = {
    pb.DATA_TYPE_BOOL: np.dtype(bool),
    pb.DATA_TYPE_UINT8: np.dtype(np.uint8),
    pb.DATA_TYPE_UINT16: np.dtype(np.uint16),
    pb.DATA_TYPE_UINT32: np.dtype(np.uint32),
    pb.DATA_TYPE_UINT64: np.dtype(np.uint64),
    pb.DATA_TYPE_INT8: np.dtype(np.int8),
    pb.DATA_TYPE_INT16: np.dtype(np.int16),
    pb.DATA_TYPE_INT32: np.dtype(np.int32),
    pb.DATA_TYPE_INT64: np.dtype(np.int64),
    pb.DATA_TYPE_FP16: np.dtype(np.float16),
    pb.DATA_TYPE_BF16: np.dtype(ml_dtypes.bfloat16),
    pb.DATA_TYPE_FP32: np.dtype(np.float32),
    pb.DATA_TYPE_FP64: np.dtype(np.float64),
    pb.DATA_TYPE_BYTES: np.dtype(object),
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
PREFIX = struct.Struct("<I")


def as_array(values):
    """Takes an array as it is, and anything else as INT32."""
    return values if isinstance(values, np.ndarray) else np.array(values, np.int32)


def strings(*elements):
    return np.array(elements, object)


def encode(values):
    array = as_array(values)
    if array.dtype == object:
        return b"".join(PREFIX.pack(len(element)) + element for element in array.flat)
    return array.tobytes()


def decode(tensor, data):
    """Fails unless `data` is exactly the size of the tensor."""
    if tensor.datatype != pb.DATA_TYPE_BYTES:
        return np.frombuffer(data, DTYPES[tensor.datatype]).reshape(tensor.shape)
    elements = []
    position = 0
    while position < len(data):
        start = position + PREFIX.size
        position = start + PREFIX.unpack_from(data, position)[0]
        elements.append(data[start:position])
    assert position == len(data)
    return strings(*elements).reshape(tensor.shape)


def describe(name, values, **content):
    array = as_array(values)
    return pb.Tensor(name=name, datatype=DATATYPES[array.dtype], shape=array.shape, **content)


def inline(name, values):
    return describe(name, values, data=encode(values))


def assert_same(actual, expected):
    expected = as_array(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same_bytes = encode(actual) == encode(expected)
    assert same_bytes, f"{actual} is not {expected}"
