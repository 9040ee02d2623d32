"""Takes Triton's place on a host with a GPU and no Triton. The process is stand_in_server.py."""

import sys

import grpc
from tritonclient.grpc import service_pb2 as wire
from tritonclient.grpc import service_pb2_grpc

from support import DEADLINE, Triton
from support.triton import TritonError


class StandIn(Triton):
    """Has no HTTP port, and all Python models that answer once are always loaded."""

    def start(self):
        server = [sys.executable, "-m", "cuda.harness.stand_in_server"]
        control = {"TENSORLEASE_TEST_CONTROL": str(self._control)}
        logged = len(self.log())
        self._spawn([*server, self.repository.path, self.grpc_address], self.env | control)
        self._wait_for_start(lambda: "listening" in self.log()[logged:])
        return self

    def call(self, path, body=None):
        """Answers, over gRPC, those of Triton's HTTP calls that the harness makes."""
        with grpc.insecure_channel(self.grpc_address) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            try:
                return _translate(stub, path.split("/"))
            except grpc.RpcError as error:
                raise TritonError(f"{path}: {error.details()}") from None


def _translate(stub, path):
    def call(method, **fields):
        request = getattr(wire, f"{method}Request")(**fields)
        return getattr(stub, method)(request, timeout=DEADLINE)

    kinds = {"systemsharedmemory": "SystemSharedMemory", "cudasharedmemory": "CudaSharedMemory"}
    match path:
        case ["models", name, "ready"] | ["repository", "models", name, "load"]:
            call("ModelMetadata", name=name)
        case [kind, "status"]:
            return [{"name": name} for name in call(f"{kinds[kind]}Status").regions]
        case [kind, "region", name, "unregister"]:
            call(f"{kinds[kind]}Unregister", name=name)
        case _:
            raise NotImplementedError(f"the stand-in has no {'/'.join(path)}")
    return None
