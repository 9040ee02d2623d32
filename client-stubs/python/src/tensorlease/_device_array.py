"""Exports arrays in GPU leases to other libraries, and imports those libraries' arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorlease import _cuda, _dlpack
from tensorlease._convert import as_numbers
from tensorlease._datatypes import Array, DType, Shape, byte_size_of, is_bfloat16
from tensorlease._errors import Error, mismatch


class DeviceArray:
    """A contiguous array in a GPU lease, which it keeps alive.

    `torch.from_dlpack(array)` and `cupy.asarray(array)` read and write it in place.
    """

    def __init__(
        self,
        gpu: _cuda.Device,
        address: int,
        shape: Shape,
        dtype: DType,
        owner: object,
        on_export: Callable[[], None] = lambda: None,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.nbytes = byte_size_of(shape, dtype)
        self._gpu = gpu
        self._address = address
        self._owner = owner
        self._on_export = on_export

    @property
    def device(self) -> str:
        """The GPU's UUID."""
        return self._gpu.uuid

    @property
    def pointer(self) -> int:
        """The device address, which is valid for as long as this array is alive."""
        self._on_export()
        return self._address

    def numpy(self) -> Array:
        """Copies the array to the host, after the work on the default stream."""
        array = np.empty(self.shape, self.dtype)
        self._gpu.copy("DtoH", array.ctypes.data, self._address, self.nbytes)
        return array

    def copy_from(self, source: Any, *, cuda_stream: Any = None) -> None:
        """Fills the array from one of the same shape, on the host or on a GPU."""
        name = "source"
        stream = _cuda.stream_handle(cuda_stream)
        array = from_gpu(name, source, self.dtype, stream) or as_numbers(name, source, self.dtype)
        if array.shape != self.shape:
            raise mismatch(name, f"must have shape {self.shape}, but has {array.shape}")
        upload(self._gpu, self._address, array, self.dtype)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array in GPU memory reaches NumPy only as a copy")
        array = np.asarray(self.numpy(), dtype)
        # A caller who writes to this copy expects to change the lease, so make that fail.
        array.flags.writeable = bool(copy)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CUDA, self._gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # Our own work on the memory is always complete, so it is safe on any stream. The capsule
        # is of the unversioned kind, which every consumer takes.
        del stream, max_version
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a lease is exported only in place. For a copy, call numpy().")
        return _dlpack.make_capsule(self.pointer, self.shape, self.dtype, self._gpu.ordinal, self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if is_bfloat16(self.dtype):
            raise AttributeError("the CUDA array interface has no bfloat16: use DLPack")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer if self.nbytes else 0, False),
            "strides": None,
            "stream": None,
        }

    def __reduce__(self) -> Any:
        raise TypeError("an array in GPU memory cannot be pickled. For a copy, call numpy().")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


def location(array: DeviceArray) -> tuple[_cuda.Device, int]:
    """Returns an array's address. Unlike `pointer`, it does not mark the lease as exported."""
    return array._gpu, array._address


def overlap(one: object, other: object) -> bool:
    """Whether two arrays may have bytes in common."""
    if isinstance(one, DeviceArray) and isinstance(other, DeviceArray):
        return -other.nbytes < other._address - one._address < one.nbytes
    both_on_host = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return both_on_host and np.may_share_memory(one, other)


def copy_to_host(array: Array | DeviceArray) -> Array:
    return array.numpy() if isinstance(array, DeviceArray) else array.copy()


def upload(gpu: _cuda.Device, address: int, source: Array | DeviceArray, dtype: DType) -> None:
    if isinstance(source, DeviceArray) and abs(source._address - address) < source.nbytes:
        source = source.numpy()  # CUDA does not say what an overlapping copy gives.
    if isinstance(source, DeviceArray):
        gpu.copy("DtoD", address, location(source)[1], source.nbytes)
    else:
        packed = np.ascontiguousarray(source, dtype)
        gpu.copy("HtoD", address, packed.ctypes.data, packed.nbytes)


def is_on_gpu(value: object) -> bool:
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _dlpack.CUDA:
        return True
    return hasattr(value, "__cuda_array_interface__")


def from_gpu(name: str, value: Any, dtype: DType, stream: int) -> DeviceArray | None:
    """Views `value` if it is in GPU memory, once its producer and `stream` have finished."""
    try:
        array = value if isinstance(value, DeviceArray) else _import(name, value, stream)
    except Error:
        raise
    except (TypeError, BufferError, RuntimeError) as error:
        raise mismatch(name, f"got a {type(value).__name__} that is unusable: {error}") from None
    if array is None:
        return None
    if array.dtype != dtype:
        raise mismatch(name, f"takes {dtype}, but got {array.dtype}. Convert it on the GPU first.")
    location(array)[0].wait_for(stream)
    return array


def _import(name: str, value: Any, stream: int) -> DeviceArray | None:
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _dlpack.CUDA:
        gpu = _cuda.find_device(value.__dlpack_device__()[1])
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            with torch.cuda.device(value.device):  # torch exports from its current device only.
                owner = value.detach().__dlpack__(stream=stream)
        else:
            owner = value.__dlpack__(stream=stream)
        found = _dlpack.read_capsule(owner)
    elif interface := getattr(value, "__cuda_array_interface__", None):
        owner, dtype = value, np.dtype(interface["typestr"])
        found = _dlpack.Description(
            interface["data"][0], tuple(interface["shape"]), dtype, interface.get("strides")
        )
        gpu = _cuda.device_of(found.pointer) if found.pointer else _cuda.find_device(0)
        if interface.get("stream") is not None:
            gpu.wait_for(interface["stream"])
    else:
        return None
    if not _is_contiguous(found):
        raise mismatch(name, "is on a GPU and not contiguous. Call contiguous() on it first.")
    return DeviceArray(gpu, found.pointer, found.shape, found.dtype, owner)


def _is_contiguous(array: _dlpack.Description) -> bool:
    if array.byte_strides is None or 0 in array.shape:
        return True
    return all(
        size == 1 or stride == byte_size_of(array.shape[axis + 1 :], array.dtype)
        for axis, (size, stride) in enumerate(zip(array.shape, array.byte_strides, strict=True))
    )
