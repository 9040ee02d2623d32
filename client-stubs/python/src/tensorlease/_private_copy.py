"""Private memory that takes the caller's writes while an abandoned request still uses a lease."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import weakref

import numpy as np

from tensorlease import _cuda
from tensorlease._datatypes import BYTE, Array, DType, Shape
from tensorlease._device_array import DeviceArray, overlap, upload
from tensorlease._errors import Error, Reason, failure

_MREMAP_MAYMOVE_FIXED = 3
_mremap = ctypes.CDLL(None, use_errno=True).mremap
_mremap.restype = ctypes.c_void_p
_mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]


class PrivateCopy:
    """Maps a copy of a host lease at the lease's own address, and later maps the lease back.

    Existing views therefore keep working. The lease's file is not reopened, since it may have been
    deleted.
    """

    def __init__(self, address: int, byte_size: int, has_other_writers: bool) -> None:
        self._address = address
        self._lease, self._copy = _anonymous(byte_size), _anonymous(byte_size)
        _map_again(address, self._lease.ctypes.data, byte_size)
        self._copy[:] = self._lease
        self._original = self._copy.copy() if has_other_writers else None

    def begin(self) -> None:
        _map_again(self._copy.ctypes.data, self._address, self._copy.size)

    def end(self) -> None:
        """It is safe to run this again after an interrupt."""
        changed = True if self._original is None else self._copy != self._original
        np.copyto(self._lease, self._copy, where=changed)
        self.cancel()

    def cancel(self) -> None:
        _map_again(self._lease.ctypes.data, self._address, self._lease.size)


def _anonymous(byte_size: int) -> Array:
    """Nothing shares this memory, but only a MAP_SHARED mapping can be mapped a second time."""
    try:
        return np.frombuffer(mmap.mmap(-1, byte_size), BYTE)
    except OSError as error:
        raise _no_copy(byte_size, error.errno or 0) from None


def _map_again(source: int, target: int, byte_size: int) -> None:
    if _mremap(source, 0, byte_size, _MREMAP_MAYMOVE_FIXED, target) != target:
        raise _no_copy(byte_size, ctypes.get_errno())


def _no_copy(byte_size: int, number: int) -> Error:
    return failure(
        Reason.MEMORY_UNAVAILABLE,
        f"cannot map a private copy of a lease of {byte_size} bytes: {os.strerror(number)}. "
        "Check this process's limits on memory.",
    )


class PrivateGpuCopy:
    """A copy of one input of a GPU lease, in this process's own GPU memory.

    A GPU address cannot be remapped. So while the copy has views, it replaces the input, and is
    copied into the lease before each request.
    """

    def __init__(self, gpu: _cuda.Device, in_lease: int, byte_size: int) -> None:
        self._gpu = gpu
        self._in_lease = in_lease
        self._byte_size = byte_size
        self._views: weakref.WeakSet[DeviceArray] = weakref.WeakSet()
        _cuda.do_what_was_put_off()  # That frees the earlier copies.
        self._address = gpu.allocate(max(byte_size, 1))
        free = functools.partial(_free, gpu, self._address, os.getpid())
        weakref.finalize(self, gpu.after_all_streams, free).atexit = False
        gpu.copy("DtoD", self._address, in_lease, byte_size)

    def view(self, shape: Shape, dtype: DType) -> DeviceArray:
        view = DeviceArray(self._gpu, self._address, shape, dtype, self)
        self._views.add(view)
        return view

    def has_views(self) -> bool:
        return bool(self._views)

    def may_hold(self, array: Array | DeviceArray) -> bool:
        return overlap(array, self.view((self._byte_size,), BYTE))

    def write(self, source: Array | DeviceArray, dtype: DType) -> None:
        upload(self._gpu, self._address, source, dtype)

    def copy_in(self) -> None:
        self._gpu.copy("DtoD", self._in_lease, self._address, self._byte_size)


def _free(gpu: _cuda.Device, address: int, pid: int) -> None:
    if pid == os.getpid():
        with contextlib.suppress(Error):  # A GPU that has failed cannot even free memory.
            gpu.free(address)
