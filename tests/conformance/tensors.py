"""NumPy arrays to and from the drivers' JSON."""

import os
import tempfile
from pathlib import Path

import numpy as np

DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype([("bfloat16", "<u2")]),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


def encode(array, folder):
    datatype = DATATYPES[array.dtype]
    tensor = {"datatype": datatype, "shape": array.shape}
    if datatype == "BYTES":
        return tensor | {"strings": array.ravel().tolist()}
    if datatype in ("INT32", "INT64", "FP32"):
        return tensor | {"values": array.ravel().tolist()}
    descriptor, path = tempfile.mkstemp(prefix="input-", dir=folder)
    with os.fdopen(descriptor, "wb") as file:
        file.write(array.tobytes())
    return tensor | {"file": path}


def decode(tensor, folder):
    dtype = DTYPES[tensor["datatype"]]
    if tensor.get("file"):
        path = Path(folder, tensor["file"])
        elements = np.frombuffer(path.read_bytes(), dtype)
        path.unlink()
    else:
        elements = np.array(tensor.get("strings") or tensor.get("values") or [], dtype)
    return elements.reshape(tensor.get("shape") or [])


def same(actual, expected):
    """Whether two arrays agree in type, shape and every element."""
    return actual.dtype == expected.dtype and np.array_equal(actual, expected)


def ints(*values):
    return np.array(values, np.int32)


def four(value):
    """The inputs of `slow`."""
    return {"INPUT0": np.full(4, value, np.int32)}


def image(byte_size):
    """The inputs of `image_sum`, of about that size."""
    return {"IMAGES": np.ones((1, 1, byte_size // 3, 3), np.uint8)}


def noise(byte_size):
    return np.frombuffer(np.random.default_rng(byte_size).bytes(byte_size), np.uint8)
