"""Shared memory without the daemon, as someone who knows tritonclient well would use it."""

import contextlib
import ctypes
import itertools
import mmap
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tritonclient.grpc
import tritonclient.http
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from bench.workloads import Workload
from support.paths import SHM

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
MAP_FIXED, MADV_POPULATE_WRITE, MADV_COLLAPSE = 0x10, 23, 25

_libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
_libc_mmap.restype = ctypes.c_void_p
_libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_numbers = itertools.count()


def remove_regions_of(pid: int) -> None:
    """For a contender's process that may have failed before it cleaned up."""
    for file in SHM.glob(f"bench-{pid}-*"):
        file.unlink(missing_ok=True)


def map_as_a_lease_is(file: int, size: int) -> memoryview:
    """Maps a new file with its pages in place: huge ones, where the kernel gives them."""
    if size < HUGE_PAGE:
        return memoryview(mmap.mmap(file, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    # Huge pages need a mapping that starts on their boundary, which `mmap` cannot ask for.
    room = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(room))
    start, whole_pages = -address % HUGE_PAGE, size - size % HUGE_PAGE
    access, in_place = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED
    if _libc_mmap(address + start, size, access, in_place, file, 0) != address + start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # The kernel collapses only what has at least one page already.
    for offset in range(0, whole_pages, HUGE_PAGE):
        os.pwrite(file, b"\0", offset)
    for advice, length in (MADV_COLLAPSE, whole_pages), (MADV_POPULATE_WRITE, size):
        with contextlib.suppress(OSError):
            room.madvise(advice, start, length)
    return memoryview(room)[start : start + size]


class Port(NamedTuple):
    """Where tritonclient connects."""

    protocol: str
    address: str

    @property
    def api(self) -> Any:
        return {"HTTP": tritonclient.http, "gRPC": tritonclient.grpc}[self.protocol]

    def connect(self) -> Any:
        return self.api.InferenceServerClient(self.address)

    def request_objects(self, work: Workload) -> tuple[list[Any], list[Any]]:
        name, datatype = work.input.name, np_to_triton_dtype(work.input.dtype)
        inputs = [self.api.InferInput(name, list(work.input.shape), datatype)]
        return inputs, [self.api.InferRequestedOutput(work.output.name)]


class ByHand:
    """One region for both tensors, and request objects that are built once.

    It maps the file itself, since tritonclient's helpers add a copy and a tracking process.
    """

    def __init__(self, port: Port, client: Any, work: Workload) -> None:
        self._client = client
        self._work = work
        self._name = f"bench-{os.getpid()}-{next(_numbers)}"
        self._path = str(SHM / self._name)
        self._output_offset = -(-work.input.byte_size // ALIGNMENT) * ALIGNMENT
        self._total = self._output_offset + work.output.byte_size
        self.inputs, self.outputs = port.request_objects(work)
        self.inputs[0].set_shared_memory(self._name, work.input.byte_size)
        self.outputs[0].set_shared_memory(self._name, work.output.byte_size, self._output_offset)

    @contextlib.contextmanager
    def region(self) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Creates, maps and registers the region, and yields views of the input and the output."""
        file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.ftruncate(file, self._total)
            memory = map_as_a_lease_is(file, self._total)
            self._client.register_system_shared_memory(self._name, f"/{self._name}", self._total)
            given, wanted = self._work.input, self._work.output
            try:
                yield (
                    np.ndarray(given.shape, given.dtype, memory),
                    np.ndarray(wanted.shape, wanted.dtype, memory, self._output_offset),
                )
            finally:
                self._unregister()
        finally:
            os.close(file)
            os.unlink(self._path)

    def infer(self) -> None:
        self._client.infer(self._work.model, self.inputs, outputs=self.outputs)

    def _unregister(self) -> None:
        # Triton lets go of a region just after it has replied.
        while True:
            try:
                self._client.unregister_system_shared_memory(self._name)
                return
            except InferenceServerException as error:
                if "in use" not in str(error):
                    raise
