"""A program that uses tritonclient's CUDA helpers, on the driver that its process finds.

The helpers call NVIDIA's cuda-python, whose runtime cannot run on the emulated driver. So
`runtime_on` stands in for that package, with the few functions that they use.
"""

import ctypes
import enum
import functools
import importlib
import sys
import types

import numpy as np

import tensorlease
from cuda.harness.driver import Driver, Handle
from dropin.app import App
from dropin.memory import MIB


class Status(enum.IntEnum):
    cudaSuccess = 0  # noqa: N815
    CUDA_SUCCESS = 0


class IpcHandle(Handle):
    def getPtr(self):  # noqa: N802
        return ctypes.addressof(self)


def runtime_on(driver):
    devices = {}

    def allocate(size):
        # The emulated driver objects to exporting less, which shares a page with its neighbours.
        pointer = driver.allocate(max(size, 2 * MIB))
        devices[pointer] = driver.current()
        return pointer

    def copy(target, source, size, _kind, _stream):
        to_device = isinstance(target, int)
        address = target if to_device else source
        driver.use(devices[max(base for base in devices if base <= address)])
        if to_device:
            driver.write(target, ctypes.string_at(source, size))
        else:
            ctypes.memmove(target, driver.read(source, size), size)

    def answering(function):
        return lambda *arguments: (Status.cudaSuccess, function(*arguments))

    functions = {
        "cudaGetDevice": lambda: driver.current() or 0,
        "cudaSetDevice": driver.use,
        "cudaDeviceGetAttribute": lambda _attribute, _device: 1,
        "cudaMalloc": allocate,
        "cudaFree": driver.free,
        "cudaIpcGetMemHandle": lambda pointer: IpcHandle.from_buffer_copy(driver.export(pointer)),
        "cudaMemcpyAsync": copy,
        "cudaStreamCreate": lambda: None,
        "cudaStreamSynchronize": lambda _stream: driver.synchronize(),
        "cuDeviceGet": lambda ordinal: ordinal,
    }
    return types.SimpleNamespace(
        **{name: answering(function) for name, function in functions.items()},
        cuDevicePrimaryCtxGetState=lambda _device: (Status.CUDA_SUCCESS, 0, 1),
        cudaError_t=Status,
        CUresult=Status,
        cudaIpcMemHandle_t=IpcHandle,
        CUDA_IPC_HANDLE_SIZE=ctypes.sizeof(Handle),
        cudaDeviceAttr=types.SimpleNamespace(cudaDevAttrUnifiedAddressing=41),
        cudaMemcpyKind=types.SimpleNamespace(cudaMemcpyDefault=4),
    )


@functools.cache
def helpers():
    runtime = runtime_on(Driver())
    bindings = types.SimpleNamespace(runtime=runtime, driver=runtime)
    sys.modules["cuda.bindings"] = bindings
    sys.modules["cuda.bindings.runtime"] = sys.modules["cuda.bindings.driver"] = runtime
    return importlib.import_module("tritonclient.utils.cuda_shared_memory")


class CudaApp(App):
    """For a process of its own."""

    def __init__(self, address):
        super().__init__(address)
        self._handles = {}

    def allocate(self, name, byte_size, device=0):
        """Gives the raw handle."""
        self._handles[name] = helpers().create_shared_memory_region(name, byte_size, device)
        return helpers().get_raw_handle(self._handles[name])

    def cuda_region(self, name, byte_size, device=0):
        handle = self.allocate(name, byte_size, device)
        self.client.register_cuda_shared_memory(name, handle, device, byte_size)

    def write(self, name, *arrays):
        helpers().set_shared_memory_region(self._handles[name], arrays)

    def read(self, name, *shape):
        return helpers().get_contents_as_numpy(self._handles[name], np.int32, shape)

    def free(self, name):
        helpers().destroy_shared_memory_region(self._handles.pop(name))

    def cuda_names(self):
        return sorted(self.client.get_cuda_shared_memory_status().regions)

    def told(self):
        return self.transcript.lines()


class Leasing:
    """A program of our own Python client's."""

    def add(self, socket, first, second):
        with tensorlease.connect(socket) as client:
            with client.model("simple").lease(memory="cuda") as io:
                io["INPUT0"], io["INPUT1"] = first, second
                return np.asarray(io.infer()["OUTPUT0"])
