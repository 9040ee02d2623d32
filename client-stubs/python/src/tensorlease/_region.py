"""A lease's memory as this process has mapped it, and the claims that keep it mapped.

A `Region` lasts as long as the daemon's lease. A `Hold` is one use of it. The lease object, every
view and every unsettled request keep a reference to the hold. So the region is free exactly when
its hold has been collected, and it is safe to release and read in any order.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from tensorlease import _cuda
from tensorlease._datatypes import BYTE, Array, DType, Shape
from tensorlease._device_array import DeviceArray, overlap, upload
from tensorlease._errors import Reason, failure
from tensorlease._private_copy import PrivateCopy
from tensorlease.v1 import tensorlease_pb2 as pb

Placement = tuple[pb.MemoryKind, str]
"""A kind of memory and a GPU's UUID."""
HOST: Placement = (pb.MEMORY_KIND_HOST, "")

_HUGE_PAGE = 2 << 20
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_SHARED_IN_PLACE = mmap.MAP_SHARED | _MAP_FIXED
_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)
_mmap = _libc.mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_madvise = _libc.madvise  # Unlike the method of a mapping, this lets other threads run.
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_file(path: str, byte_size: int) -> tuple[mmap.mmap, int]:
    """Maps the start of a file, and gives its address. Unlike mmap(fd), it keeps no descriptor."""
    descriptor = os.open(path, os.O_RDWR | os.O_CLOEXEC | os.O_NOFOLLOW)
    try:
        if os.lseek(descriptor, 0, os.SEEK_END) < byte_size:
            raise failure(Reason.LEASE_LOST, f"the lease's file {path} has been truncated")
        # The kernel aligns a mapping of whole huge pages, which the lease's huge pages require.
        padding = -byte_size % _HUGE_PAGE if byte_size > _HUGE_PAGE else 0
        mapping = mmap.mmap(-1, byte_size + padding, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        if _mmap(address, byte_size, _READ_WRITE, _SHARED_IN_PLACE, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return mapping, address
    finally:
        os.close(descriptor)


class Region:
    def __init__(self, info: pb.LeaseInfo, placement: Placement) -> None:
        self.id = info.id
        self.byte_size = info.byte_size
        self.path = info.path
        self.cuda_ipc_handle = info.cuda_ipc_handle
        self.fallback_reason = info.fallback_reason
        self.placement = placement
        """The placement that was requested, by which the cache looks it up."""
        self.pins: set[int] = set()
        self.lost: pb.Error | None = None
        self.may_be_lost = False
        self.reusable = True
        self.lent = False
        """Whether a result of `model.infer` lies in it."""
        self.serves_request = False
        """Whether it was taken for one request, which has yet to settle."""
        self.exported = False
        """Whether the application has had its device address, and so may have queued work on it."""
        self._foreign_work: threading.Event | None = None
        """Is set once the work that its last user may have left queued has finished."""
        self.has_handle = False
        """Whether it may have been mapped again, by `attach`."""
        self.private: PrivateCopy | None = None
        """Set while its views show a private copy, which no request may be sent to read."""
        self.thread: int | None = None
        """The thread that has used it, or 0 if several have."""
        self.idle_since = 0.0
        self.hold_ref: HoldRef | None = None

        self.gpu: _cuda.Device | None = None
        self.mapping: Any = None
        if info.memory == pb.MEMORY_KIND_CUDA:
            self.gpu = _cuda.find_device(info.device)
            self.address = self.gpu.open(info.cuda_ipc_handle, info.cuda_ipc_advice)
        else:
            self.mapping, self.address = self._map()

    def warm_up(self, byte_size: int) -> None:
        """Maps the first pages at once, which is quicker than a fault for each."""
        if self.gpu is None and byte_size > mmap.PAGESIZE:
            _madvise(self.address, byte_size, _MADV_POPULATE_WRITE)  # Refused before Linux 5.14.

    def write(self, offset: int, source: Array | DeviceArray, dtype: DType) -> None:
        if self.gpu is not None:
            upload(self.gpu, self.address + offset, source, dtype)
        else:
            np.ndarray(source.shape, dtype, self.mapping, offset)[...] = source

    def read(self, offset: int, shape: Shape, dtype: DType) -> Array:
        if self.gpu is not None:
            return DeviceArray(self.gpu, self.address + offset, shape, dtype, self).numpy()
        return np.ndarray(shape, dtype, self.mapping, offset).copy()

    def may_hold(self, array: Array | DeviceArray, end: int) -> bool:
        """Whether any of an array may lie in this region's bytes before `end`."""
        if self.gpu is not None:
            return overlap(array, DeviceArray(self.gpu, self.address, (end,), BYTE, self))
        if not isinstance(array, np.ndarray) or array.base is None:
            return False
        return self.has_handle or overlap(array, np.ndarray(end, BYTE, self.mapping))

    def note_thread(self) -> None:
        thread = threading.get_ident()
        self.thread = thread if self.thread in (None, thread) else 0

    def make_private(self) -> None:
        """Redirects a host region's views to a private copy, until `share` is called."""
        if self.private is None:
            private = PrivateCopy(self.address, self.byte_size, self.has_handle)
            try:
                self.private = private
                private.begin()
            except BaseException:
                private.cancel()
                self.private = None
                raise

    def share(self) -> None:
        """No request may be using the region."""
        if self.private is not None:
            self.private.end()
            self.private = None

    def reclaim(self) -> None:
        """Ends what the last user left unfinished."""
        self.thread = None
        self.share()
        if self.gpu is not None:
            self.note_unused()
            if self.has_foreign_work():
                self.gpu.wait_for_all_streams()

    def zero(self) -> None:
        if self.gpu is not None:
            self.gpu.zero(self.address, self.byte_size)
        else:
            ctypes.memset(self.address, 0, self.byte_size)

    def note_export(self) -> None:
        self.exported = True

    def note_unused(self) -> None:
        """A GPU tensor can be dropped while kernels that use it are still queued."""
        if self.exported and self.gpu is not None:
            finished = threading.Event()
            self.gpu.after_all_streams(finished.set)
            self._foreign_work, self.exported = finished, False

    def has_foreign_work(self) -> bool:
        return self._foreign_work is not None and not self._foreign_work.is_set()

    def close(self) -> None:
        """The application's kernels must have finished, or their fault would break the context."""
        self.mapping = self.private = None
        if self.gpu is not None:
            self.gpu.close(self.address)

    def _map(self) -> tuple[mmap.mmap, int]:
        try:
            return map_file(self.path, self.byte_size)
        except FileNotFoundError:
            cause = (
                "this process does not see the daemon's /dev/shm. Share it: --ipc=container:NAME "
                "or --ipc=host in Docker, one memory-backed emptyDir at /dev/shm in a pod"
            )
        except PermissionError as error:
            cause = f"{error.strerror}. Only the user who leased it can."
        except OSError as error:
            cause = f"{error.strerror}. Check this process's limits on open files and on memory."
        raise failure(Reason.MEMORY_UNAVAILABLE, f"cannot map {self.path}: {cause}")


class Hold:
    __slots__ = ("__weakref__", "parent", "region")

    def __init__(self, region: Region, parent: Hold | None = None) -> None:
        self.region = region
        self.parent = parent
        """A ring's own hold, if this is one use of a slot."""

    def view(self, offset: int, shape: Shape, dtype: DType) -> Any:
        region = self.region
        if region.gpu is not None:
            address = region.address + offset
            return DeviceArray(region.gpu, address, shape, dtype, self, region.note_export)
        anchor = _Anchor(shape, dtype, region.mapping, offset)
        anchor.hold = self
        return anchor.view(np.ndarray)


class HoldRef(weakref.ref[Hold]):
    """Tells which region a hold was for, after the hold has gone."""

    __slots__ = ("region",)
    region: Region


class _Anchor(np.ndarray[Any, Any]):
    """The base of a view, and so of every array that is derived from it."""

    hold: Hold


def hold_under(array: Array) -> Hold | None:
    base: Any = array.base
    while isinstance(base, np.ndarray):
        if isinstance(base, _Anchor):
            return base.hold
        base = base.base
    return None
