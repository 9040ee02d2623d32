"""Runs a test of the Python client in a process of its own, and plays torch and CuPy there."""

import ctypes
import importlib.util
import inspect
import pickle
import subprocess
import sys
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from os import environ

import numpy as np
import pytest

import tensorlease
from cuda.harness.driver import Driver
from support import DEADLINE

MADE_THERE = {"client", "driver"}


def in_app(*models, visible=None, gpus=1, needs=(), **daemon_options):
    """Makes a test that runs in a new process, against a daemon whose Triton has these models.

    It may take `client`, `driver`, `socket`, `devices`, `gate`, and fixtures that can be pickled.
    `needs` are modules without which, or without a real GPU, it is skipped.
    """

    def decorate(body):
        wanted = list(inspect.signature(body).parameters)

        def test(request, cuda):
            _skip_without(needs, cuda)
            cuda.need_devices(gpus)
            cuda.triton.load(*models)
            daemon = cuda.daemon(**daemon_options)
            known = {"socket": daemon.socket, "devices": cuda.devices, "gate": cuda.triton.gate()}
            arguments = {
                name: known[name] if name in known else request.getfixturevalue(name)
                for name in wanted
                if name not in MADE_THERE
            }
            module = f"cuda.{body.__module__.rpartition('.')[2]}"
            done = subprocess.run(
                [sys.executable, "-m", __name__],
                input=pickle.dumps((module, body.__name__, daemon.socket, arguments)),
                env=environ | cuda.env(visible),
                stderr=subprocess.PIPE,
                timeout=4 * DEADLINE,
            )
            # Unlike our client, torch and CuPy may print warnings.
            assert done.returncode == 0 and (needs or not done.stderr), done.stderr.decode()
            cuda.triton.open_gates()
            daemon.wait_until_empty()

        test.body = body
        return test

    return decorate


def _skip_without(modules, cuda):
    for module in modules:
        if cuda.emulation or importlib.util.find_spec(module) is None:
            pytest.skip(f"needs a real GPU and {module}")


class ManagedTensor(ctypes.Structure):
    """DLManagedTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, c_void_p)),
    )


def _capsule_api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((f"PyCapsule_{name}", ctypes.pythonapi))


_FRESH, _USED = b"dltensor", b"used_dltensor"


class Consumer:
    """Takes over an array by DLPack as torch does, and keeps nothing else of it."""

    def __init__(self, array, stream=None):
        device = array.__dlpack_device__()
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        address = _capsule_api("GetPointer", c_void_p, ctypes.py_object, c_char_p)(capsule, _FRESH)
        _capsule_api("SetName", c_int32, ctypes.py_object, c_char_p)(capsule, _USED)
        self._tensor = tensor = ManagedTensor.from_address(address)
        assert tuple(tensor.device) == device
        assert tensor.lanes == 1
        self.device, self.type = device, (tensor.code, tensor.bits)
        self.pointer = tensor.data + tensor.byte_offset
        self.shape = tuple(tensor.shape[: tensor.ndim])
        for axis, size in enumerate(self.shape if tensor.strides else ()):
            assert size == 1 or tensor.strides[axis] == np.prod(self.shape[axis + 1 :])

    def delete(self):
        self._tensor.deleter(ctypes.addressof(self._tensor))


class Foreign:
    """An array in GPU memory of its own, whose bytes are still queued on a side stream."""

    def __init__(self, driver, array, device=0, strides=None):
        driver.use(device)
        self.driver, self.device, self.array, self.strides = driver, device, array, strides
        self.pointer = driver.allocate(array.nbytes)
        self.stream = driver.create_stream()
        self.data = array.tobytes()
        driver.queue_write(self.pointer, self.data, self.stream)


class ByInterface(Foreign):
    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.array.shape,
            "typestr": self.array.dtype.str,
            "data": (self.pointer, False),
            "strides": self.strides,
            "stream": self.stream,
        }


class ByDlpack(Foreign):
    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream):
        assert stream not in (0, -1), "the consumer must name a stream to be made safe"
        self.driver.synchronize(self.stream)
        shape, dtype = self.array.shape, self.array.dtype
        self._tensor = ManagedTensor(
            data=self.pointer - 256,
            byte_offset=256,
            device=(2, self.device),
            ndim=len(shape),
            code="iuf".index(dtype.kind),
            bits=dtype.itemsize * 8,
            lanes=1,
            shape=(c_int64 * len(shape))(*shape),
        )
        if self.strides:
            steps = [stride // dtype.itemsize for stride in self.strides]
            self._tensor.strides = (c_int64 * len(shape))(*steps)
        new = _capsule_api("New", ctypes.py_object, c_void_p, c_char_p, c_void_p)
        return new(ctypes.addressof(self._tensor), _FRESH, None)


def main():
    module, name, socket, arguments = pickle.load(sys.stdin.buffer)
    body = getattr(importlib.import_module(module), name).body
    makers = {"client": lambda: tensorlease.connect(socket), "driver": Driver}
    wanted = inspect.signature(body).parameters
    body(**arguments, **{name: make() for name, make in makers.items() if name in wanted})


if __name__ == "__main__":
    main()
