"""DLPack capsules for GPU memory, written and read through ctypes."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tensorlease._datatypes import DType, Shape, dtype_of, is_bfloat16

CUDA = 2
_BFLOAT_CODE = 4
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule's DLManagedTensor starts."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_tensor_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Description(NamedTuple):
    pointer: int
    shape: Shape
    dtype: DType
    byte_strides: Shape | None


class _Disguise:
    """Shows device memory to NumPy as if it were the host's. It must never be read that way."""

    def __init__(self, pointer: int, shape: Shape, typestr: str, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (pointer, False),
            "shape": shape,
            "typestr": typestr,
        }


def make_capsule(pointer: int, shape: Shape, dtype: DType, ordinal: int, owner: object) -> Any:
    """A capsule that keeps `owner` alive until its consumer is done.

    NumPy makes it, because its deleter is in C. One written in Python would be unsafe while an
    exception is being raised, and while the interpreter exits.
    """
    typestr = "<u2" if is_bfloat16(dtype) else dtype.str
    capsule = np.asarray(_Disguise(pointer, shape, typestr, owner)).__dlpack__()
    tensor = _tensor_in(capsule, b"dltensor").contents
    tensor.device_type, tensor.device_id = CUDA, ordinal
    if is_bfloat16(dtype):
        tensor.code = _BFLOAT_CODE
    return capsule


def read_capsule(capsule: object) -> Description:
    """Looks into a capsule without using it up, so the memory lasts as long as the capsule."""
    tensor = _tensor_in(capsule, b"dltensor").contents
    if tensor.lanes == 1 and (tensor.code, tensor.bits) == (_BFLOAT_CODE, 16):
        dtype = dtype_of("BF16")
    elif tensor.lanes == 1 and tensor.code in _KINDS:
        dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    else:
        raise TypeError(f"its DLPack type (code {tensor.code}, {tensor.bits} bits) is not Triton's")
    strides = None
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    shape = tuple(tensor.shape[: tensor.ndim])
    return Description((tensor.data or 0) + tensor.byte_offset, shape, dtype, strides)
