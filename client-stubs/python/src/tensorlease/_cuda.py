"""The CUDA driver, loaded when it is first needed.

All work is done in a device's primary context, which torch and CuPy use too, and the caller's
current context is put back afterwards.

Synchronising a context is invalid while any of its streams is being captured into a graph, as
`torch.cuda.graph` and `torch.compile` do. So we synchronise only inside the application's own
calls, never on our thread or in a finalizer. Work that needs it is deferred with
`after_all_streams`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from tensorlease._errors import Error, Reason, failure, invalid

LEGACY_STREAM = 1
"""The default stream, as the driver, DLPack and the CUDA array interface all name it."""
_PER_THREAD_STREAM = 2
_LAZY_ENABLE_PEER_ACCESS = 1
_POINTER_DEVICE_ORDINAL = 9
_CAPTURE_MODE_RELAXED = 2

_put_off: dict[Callable[[], None], Device] = {}
"""Actions that are deferred until the work now queued on a GPU has finished."""


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


# The names without a suffix exist too, but are older calls with narrower arguments.
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetUuid_v2": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuCtxSynchronize": [],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuStreamSynchronize": [c_void_p],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), _IpcHandle, c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemsetD8_v2": [c_uint64, ctypes.c_ubyte, c_size_t],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuMemcpyDtoD_v2": [c_uint64, c_uint64, c_size_t],
    "cuPointerGetAttribute": [c_void_p, c_int, c_uint64],
}


def _unavailable(cause: str) -> Error:
    return failure(Reason.MEMORY_UNAVAILABLE, f"this process cannot use GPU memory: {cause}")


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        for name, arguments in _SIGNATURES.items():
            getattr(driver, name).argtypes = arguments
    except OSError as error:
        raise _unavailable(f"the NVIDIA driver is not installed ({error})") from None
    except AttributeError as error:
        raise _unavailable(f"the NVIDIA driver is older than CUDA 11.4 ({error})") from None
    return driver


def _call(function: str, *arguments: object, advice: str = "") -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        cause = f"{function} failed with {(name.value or b'').decode() or status}"
        raise _unavailable(f"{cause}. {advice}" if advice else cause)


class Device:
    """A GPU that this process can see."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = c_int()
        self._context = c_void_p()
        _call("cuDeviceGet", byref(self._handle), ordinal)
        identity = ctypes.create_string_buffer(16)
        _call("cuDeviceGetUuid_v2", identity, self._handle)
        self.uuid = f"GPU-{uuid.UUID(bytes=identity.raw)}"

    def open(self, ipc_handle: bytes, advice: str) -> int:
        pointer = c_uint64()
        handle = _IpcHandle.from_buffer_copy(ipc_handle)
        with self._current():
            flags = _LAZY_ENABLE_PEER_ACCESS
            _call("cuIpcOpenMemHandle_v2", byref(pointer), handle, flags, advice=advice)
        return pointer.value

    def close(self, pointer: int) -> None:
        with self._current():
            _call("cuIpcCloseMemHandle", pointer)

    def allocate(self, byte_size: int) -> int:
        pointer = c_uint64()
        with self._current():
            _call("cuMemAlloc_v2", byref(pointer), byte_size)
        return pointer.value

    def free(self, pointer: int) -> None:
        with self._current():
            _call("cuMemFree_v2", pointer)

    def zero(self, pointer: int, byte_size: int) -> None:
        with self._current():
            _call("cuMemsetD8_v2", pointer, 0, byte_size)
            _call("cuStreamSynchronize", None)

    def copy(self, direction: str, target: int, source: int, byte_size: int) -> None:
        """Copies "HtoD", "DtoH" or "DtoD", and returns when the bytes have arrived."""
        if byte_size:
            with self._current():
                _call(f"cuMemcpy{direction}_v2", target, source, byte_size)
                _call("cuStreamSynchronize", None)

    def wait_for(self, stream: int) -> None:
        with self._current():
            _call("cuStreamSynchronize", None if stream == LEGACY_STREAM else stream)

    def wait_for_all_streams(self) -> None:
        """Waits for all streams, and then runs the deferred actions."""
        due = [action for action, gpu in _put_off.copy().items() if gpu is self]
        # If this fails the context is broken, so its work is over all the same.
        with contextlib.suppress(Error), self._current():
            _call("cuCtxSynchronize")
        for action in due:
            if _put_off.pop(action, None):
                action()

    def after_all_streams(self, action: Callable[[], None]) -> None:
        """Defers an action. It does not call CUDA, so it is safe on any thread at any time."""
        _put_off[action] = self

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        if not self._context:
            _call("cuDevicePrimaryCtxRetain", byref(self._context), self._handle)
        _call("cuCtxPushCurrent_v2", self._context)
        # Otherwise most calls of this thread would spoil a capture by another.
        mode = c_int(_CAPTURE_MODE_RELAXED)
        _driver().cuThreadExchangeStreamCaptureMode(byref(mode))
        try:
            yield
        finally:
            _driver().cuThreadExchangeStreamCaptureMode(byref(mode))
            _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


@functools.cache
def _devices() -> list[Device]:
    _call("cuInit", 0)
    count = c_int()
    _call("cuDeviceGetCount", byref(count))
    return [Device(ordinal) for ordinal in range(count.value)]


def do_what_was_put_off() -> None:
    """Synchronises the GPUs that have deferred actions. Call it only from an application's call."""
    for gpu in set(_put_off.copy().values()):
        gpu.wait_for_all_streams()


def find_device(wanted: int | str) -> Device:
    """Finds a GPU by this process's ordinal, or by its UUID or the start of it."""
    text = str(wanted).strip().lower().removeprefix("cuda:")
    if text.isdecimal():
        found = [device for device in _devices() if device.ordinal == int(text)]
    else:
        start = "gpu-" + text.removeprefix("gpu-").removeprefix("mig-")
        found = [device for device in _devices() if device.uuid.lower().startswith(start)]
    if len(found) != 1:
        seen = ", ".join(f"{device.ordinal} ({device.uuid})" for device in _devices()) or "none"
        problem = "several GPUs match" if found else "it cannot see the GPU"
        raise _unavailable(f"{problem} {wanted}. It sees: {seen}. Check CUDA_VISIBLE_DEVICES.")
    return found[0]


def device_of(pointer: int) -> Device:
    _devices()
    ordinal = c_int()
    _call("cuPointerGetAttribute", byref(ordinal), _POINTER_DEVICE_ORDINAL, pointer)
    return find_device(ordinal.value)


def stream_handle(stream: Any) -> int:
    """The driver's handle for a stream of torch, CuPy or cuda-python, or for a bare handle."""
    if stream is None:
        return LEGACY_STREAM
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise invalid(f"cuda_stream must be a CUDA stream or its handle, not {stream!r}")
    return handle or LEGACY_STREAM


def wait_for_stream(gpus: Iterable[Device | None], stream: int) -> None:
    """Every device has its default streams, whereas any other stream is of one device."""
    devices = list(dict.fromkeys(filter(None, gpus)))
    for device in devices if stream <= _PER_THREAD_STREAM else devices[:1]:
        device.wait_for(stream)
