"""Triton's own gRPC API, with no daemon in between."""

import contextlib
import mmap
import os
import queue
import tempfile
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2 as wire
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from api.tensors import encode
from support import DEADLINE, wait_until
from support.paths import SHM

TENSOR_BYTES = 16


class Region:
    """A file in /dev/shm. A request has four INT32 at its offset, and gets four 64 later."""

    def __init__(self):
        descriptor, path = tempfile.mkstemp(dir=SHM, prefix="contract-")
        os.ftruncate(descriptor, mmap.PAGESIZE)
        self.memory = mmap.mmap(descriptor, mmap.PAGESIZE)
        os.close(descriptor)
        self.path = Path(path)
        self.name = self.path.name

    def close(self):
        self.memory.close()
        self.path.unlink(missing_ok=True)

    def request(self, model, value, offset=0, gate=None):
        self.memory[offset : offset + TENSOR_BYTES] = encode([value] * 4)
        tensor = {"name": "INPUT0", "datatype": "INT32", "shape": [4]}
        parameters = gate.parameters if gate else {}
        return wire.ModelInferRequest(
            model_name=model,
            inputs=[{**tensor, "parameters": self._at(offset)}],
            outputs=[{"name": "OUTPUT0", "parameters": self._at(offset + 64)}],
            parameters={name: {"string_param": text} for name, text in parameters.items()},
        )

    def holds_output(self, value, offset=0):
        return self.memory[offset + 64 : offset + 64 + TENSOR_BYTES] == encode([value] * 4)

    def _at(self, offset):
        return {
            "shared_memory_region": {"string_param": self.name},
            "shared_memory_offset": {"int64_param": offset},
            "shared_memory_byte_size": {"int64_param": TENSOR_BYTES},
        }


class Direct:
    def __init__(self, address):
        self._channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        self._stub = GRPCInferenceServiceStub(self._channel)
        self._streams = []

    def close(self):
        for requests in self._streams:
            requests.put(None)
        self._channel.close()

    def call(self, method, headers=(), **fields):
        request = getattr(wire, f"{method}Request")(**fields)
        return getattr(self._stub, method)(request, timeout=DEADLINE, metadata=headers)

    def start(self, request):
        return self._stub.ModelInfer.future(request, timeout=2 * DEADLINE)

    def start_on_stream(self, request):
        """A request that is safe to cancel in any release."""
        self._streams.append(requests := queue.SimpleQueue())
        requests.put(request)
        return self._stub.ModelStreamInfer(iter(requests.get, None))

    def register(self, region):
        size = len(region.memory)
        self.call("SystemSharedMemoryRegister", name=region.name, key=region.name, byte_size=size)

    def unregister(self, name):
        """Whether Triton agreed. No name means every region."""
        try:
            self.call("SystemSharedMemoryUnregister", name=name)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.INTERNAL:
                raise
            return False
        return True

    def has(self, name):
        try:
            return name in self.call("SystemSharedMemoryStatus", name=name).regions
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                raise
            return False

    def regions(self, prefix):
        names = self.call("SystemSharedMemoryStatus").regions
        return sorted(name for name in names if name.startswith(prefix))

    def try_fence(self, name):
        self.unregister(name)
        return not self.has(name)

    def fence(self, name):
        wait_until(lambda: self.try_fence(name), f"Triton to let go of {name}")


@contextlib.contextmanager
def answered(code, opening):
    """Expects a gRPC error with this code, whose text starts with those words."""
    try:
        yield
    except grpc.RpcError as error:
        assert (error.code().name, error.details()[: len(opening)]) == (code, opening)
    else:
        raise AssertionError(f"the call succeeded, and should have failed with {code}")
