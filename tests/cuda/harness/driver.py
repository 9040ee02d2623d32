"""The CUDA driver by ctypes, real or emulated: what a program with CUDA code of its own does.

Never use it in pytest's own process, which could not unload it again. `Remote` runs it in another.
"""

import contextlib
import ctypes
import os
import uuid
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

LAZY_ENABLE_PEER_ACCESS = 1
NON_BLOCKING = 1
CAPTURE_GLOBAL, CAPTURE_RELAXED = 0, 2


class CudaError(Exception):
    """Its arguments are the function and the name of its error."""


class Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class Driver:
    def __init__(self, *, initialize=True, uid=None):
        self.library = ctypes.CDLL("libcuda.so.1")
        if uid is not None:
            os.setuid(uid)
        self._uuids = []
        self._contexts = {}
        if initialize:
            self.call("cuInit", 0)

    def call(self, function, *arguments):
        if status := getattr(self.library, function)(*arguments):
            name = ctypes.c_char_p()
            self.library.cuGetErrorName(status, byref(name))
            raise CudaError(function, name.value.decode() if name.value else str(status))

    def ask(self, kind, function, *arguments):
        """Calls a function that answers in its first argument."""
        answer = kind()
        self.call(function, byref(answer), *arguments)
        return getattr(answer, "value", answer)

    def devices(self):
        """The UUIDs of the GPUs that this process sees, in its order."""
        if not self._uuids:
            for ordinal in range(self.ask(c_int, "cuDeviceGetCount")):
                raw = self.ask(ctypes.c_ubyte * 16, "cuDeviceGetUuid_v2", self._device(ordinal))
                self._uuids.append(f"GPU-{uuid.UUID(bytes=bytes(raw))}")
        return self._uuids

    def use(self, device):
        """Makes current the primary context of a GPU, given by UUID or ordinal."""
        ordinal = self.devices().index(device) if isinstance(device, str) else device
        if ordinal not in self._contexts:
            context = self.ask(c_void_p, "cuDevicePrimaryCtxRetain", self._device(ordinal))
            self._contexts[ordinal] = c_void_p(context)
        self.call("cuCtxSetCurrent", self._contexts[ordinal])

    def current(self):
        """The ordinal of the current GPU, or None."""
        has_context = self.ask(c_void_p, "cuCtxGetCurrent")
        return self.ask(c_int, "cuCtxGetDevice") if has_context else None

    def memory(self):
        """The current GPU's used and total bytes."""
        total = c_size_t()
        free = self.ask(c_size_t, "cuMemGetInfo_v2", byref(total))
        return total.value - free, total.value

    def allocate(self, size):
        return self.ask(c_uint64, "cuMemAlloc_v2", c_size_t(size))

    def free(self, pointer):
        self.call("cuMemFree_v2", c_uint64(pointer))

    def size_of(self, pointer):
        """The size of the allocation that holds an address."""
        size = c_size_t()
        self.call("cuMemGetAddressRange_v2", None, byref(size), c_uint64(pointer))
        return size.value

    def export(self, pointer):
        return bytes(self.ask(Handle, "cuIpcGetMemHandle", c_uint64(pointer)))

    def open(self, handle, flags=LAZY_ENABLE_PEER_ACCESS):
        return self.ask(c_uint64, "cuIpcOpenMemHandle_v2", Handle.from_buffer_copy(handle), flags)

    def close(self, pointer):
        self.call("cuIpcCloseMemHandle", c_uint64(pointer))

    def create_stream(self, flags=NON_BLOCKING):
        return self.ask(c_void_p, "cuStreamCreate", flags)

    def synchronize(self, stream=0):
        self.call("cuStreamSynchronize", c_void_p(stream))

    @contextlib.contextmanager
    def capturing(self):
        """Captures a stream as `torch.cuda.graph` does, and fails if anything spoiled that."""
        stream = self.begin_capture()
        yield
        self.end_capture(stream)

    def begin_capture(self):
        stream = self.create_stream()
        self.call("cuStreamBeginCapture_v2", c_void_p(stream), CAPTURE_GLOBAL)
        return stream

    def end_capture(self, stream):
        self.call("cuStreamEndCapture", c_void_p(stream), byref(c_void_p()))

    def set_capture_mode(self, mode):
        self.ask(lambda: c_int(mode), "cuThreadExchangeStreamCaptureMode")

    def queue_write(self, pointer, data, stream=0):
        size = c_size_t(len(data))
        self.call("cuMemcpyHtoDAsync_v2", c_uint64(pointer), data, size, c_void_p(stream))

    def write(self, pointer, data):
        self.queue_write(pointer, data)
        self.synchronize()

    def read(self, pointer, size):
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", data, c_uint64(pointer), c_size_t(size))
        return data.raw

    def copy(self, target, source, size):
        self.call("cuMemcpyDtoD_v2", c_uint64(target), c_uint64(source), c_size_t(size))
        self.synchronize()

    def touch(self, pointer):
        """Reads device memory as if it were the host's."""
        return ctypes.string_at(pointer, 1)

    def _device(self, ordinal):
        return self.ask(c_int, "cuDeviceGet", ordinal)
