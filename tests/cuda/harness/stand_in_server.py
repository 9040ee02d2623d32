"""A stand-in for Triton: its gRPC API, as far as GPU leases need it.

It opens CUDA handles as Triton does, in a process of its own. It runs the code of tests/models on
copies in host memory, and where a model returns an input unchanged, it copies on the device.
"""

# gRPC gives its methods their names.
# ruff: noqa: N802

import collections
import contextlib
import dataclasses
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2 as wire
from tritonclient.grpc import service_pb2_grpc

from cuda.harness.driver import CudaError, Driver
from cuda.harness.stand_in_models import Model

Code = grpc.StatusCode


class HostRegion:
    def __init__(self, request):
        with open(f"/dev/shm/{request.key.lstrip('/')}", "r+b") as file:
            self.bytes = mmap.mmap(file.fileno(), request.byte_size)

    def read(self, offset, size):
        return self.bytes[offset : offset + size]

    def write(self, offset, data):
        self.bytes[offset : offset + len(data)] = data

    def close(self):
        self.bytes.close()


class CudaRegion:
    def __init__(self, request):
        self.driver = Driver()
        self.ordinal = request.device_id
        self.base = self._gpu().open(request.raw_handle)
        assert self.driver.size_of(self.base) >= request.byte_size

    def read(self, offset, size):
        return self._gpu().read(self.base + offset, size)

    def write(self, offset, data):
        self._gpu().write(self.base + offset, data)

    def copy(self, offset, source, size):
        self._gpu().copy(self.base + offset, source.region.base + source.offset, size)

    def close(self):
        self._gpu().close(self.base)

    def _gpu(self):
        self.driver.use(self.ordinal)
        return self.driver


@dataclasses.dataclass
class Place:
    """Where a tensor of a request lies."""

    region: HostRegion | CudaRegion
    offset: int
    size: int

    def is_on_gpu(self):
        return isinstance(self.region, CudaRegion)


class Server(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, repository):
        self.repository = repository
        self.lock = threading.Lock()
        self.models = {}
        self.regions = {}
        self.pins = collections.Counter()

    def ServerLive(self, request, context):
        return wire.ServerLiveResponse(live=True)

    def ServerReady(self, request, context):
        return wire.ServerReadyResponse(ready=True)

    def ServerMetadata(self, request, context):
        extensions = ["system_shared_memory", "cuda_shared_memory"]
        return wire.ServerMetadataResponse(name="triton", version="2.51.0", extensions=extensions)

    def ModelReady(self, request, context):
        self._model(request.name, context)
        return wire.ModelReadyResponse(ready=True)

    def ModelMetadata(self, request, context):
        return self._model(request.name, context).metadata()

    def ModelConfig(self, request, context):
        return wire.ModelConfigResponse(config=self._model(request.name, context).config)

    def SystemSharedMemoryRegister(self, request, context):
        self.regions[request.name] = HostRegion(request)
        return wire.SystemSharedMemoryRegisterResponse()

    def CudaSharedMemoryRegister(self, request, context):
        try:
            self.regions[request.name] = CudaRegion(request)
        except CudaError as error:
            print(error, flush=True)
            refusal = "failed to register shared memory region: invalid args"
            context.abort(Code.INVALID_ARGUMENT, refusal)
        return wire.CudaSharedMemoryRegisterResponse()

    def SystemSharedMemoryStatus(self, request, context):
        return self._status(HostRegion, wire.SystemSharedMemoryStatusResponse, request, context)

    def CudaSharedMemoryStatus(self, request, context):
        return self._status(CudaRegion, wire.CudaSharedMemoryStatusResponse, request, context)

    def SystemSharedMemoryUnregister(self, request, context):
        self._unregister(HostRegion, request.name, context)
        return wire.SystemSharedMemoryUnregisterResponse()

    def CudaSharedMemoryUnregister(self, request, context):
        self._unregister(CudaRegion, request.name, context)
        return wire.CudaSharedMemoryUnregisterResponse()

    def ModelInfer(self, request, context):
        model = self._model(request.model_name, context)
        with contextlib.ExitStack() as pins:
            sources = self._places(request.inputs, pins, context)
            targets = self._places(request.outputs, pins, context)
            inline = iter(request.raw_input_contents)
            contents = {}
            for tensor in request.inputs:
                at = sources.get(tensor.name)
                contents[tensor.name] = at.region.read(at.offset, at.size) if at else next(inline)
            try:
                outputs = model.run(request, contents)
            except ValueError as error:
                context.abort(Code.INTERNAL, str(error))

            response = wire.ModelInferResponse(
                model_name=request.model_name, model_version="1", id=request.id
            )
            for output in outputs:
                response.outputs.add(name=output.name, datatype=output.datatype, shape=output.shape)
                target = targets.get(output.name)
                response.raw_output_contents.append(b"" if target else output.data)
                if target:
                    _deliver(output, target, sources.get(output.same_as), context)
            return response

    def _model(self, name, context):
        with self.lock:
            if not (self.repository / name / "config.pbtxt").exists():
                context.abort(Code.NOT_FOUND, f"Request for unknown model: '{name}' is not found")
            if name not in self.models:
                self.models[name] = Model(self.repository / name)
            return self.models[name]

    def _status(self, kind, response, request, context):
        names = [name for name, region in list(self.regions.items()) if isinstance(region, kind)]
        if request.name and request.name not in names:
            context.abort(Code.NOT_FOUND, f"Unable to find shared memory region: '{request.name}'")
        return response(
            regions={name: {"name": name} for name in names if request.name in ("", name)}
        )

    def _unregister(self, kind, name, context):
        with self.lock:
            if self.pins[name]:
                refusal = (
                    f"Cannot unregister shared memory region '{name}', it is currently in use."
                )
                context.abort(Code.INTERNAL, refusal)
            if isinstance(self.regions.get(name), kind):
                self.regions[name].close()
                del self.regions[name]

    def _places(self, tensors, pins, context):
        places = {}
        for tensor in tensors:
            if "shared_memory_region" not in tensor.parameters:
                continue
            name = tensor.parameters["shared_memory_region"].string_param
            self._pin(name, 1)
            pins.callback(self._pin, name, -1)
            if name not in self.regions:
                context.abort(Code.NOT_FOUND, f"Unable to find shared memory region: '{name}'")
            places[tensor.name] = Place(
                self.regions[name],
                tensor.parameters["shared_memory_offset"].int64_param,
                tensor.parameters["shared_memory_byte_size"].int64_param,
            )
        return places

    def _pin(self, name, change):
        with self.lock:
            self.pins[name] += change


def _deliver(output, target, source, context):
    size = len(output.data)
    if size > target.size:
        context.abort(
            Code.INTERNAL,
            f"shared memory size specified with the request for output '{output.name}' "
            f"({target.size} bytes) should be at least {size} bytes to hold the results",
        )
    if source and source.is_on_gpu() and target.is_on_gpu():
        target.region.copy(target.offset, source, size)
    else:
        target.region.write(target.offset, output.data)


def serve(repository, address):
    server = grpc.server(ThreadPoolExecutor(16), options=[("grpc.max_receive_message_length", -1)])
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Server(Path(repository)), server)
    server.add_insecure_port(address)
    server.start()
    print("listening", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    serve(*sys.argv[1:])
