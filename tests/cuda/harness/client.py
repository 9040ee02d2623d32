"""A client of the daemon, made of the generated gRPC stubs and the CUDA driver alone."""

import functools
import os
import threading

import grpc
import numpy as np

from cuda.harness.driver import Driver
from support import DEADLINE
from tensorlease.v1 import tensorlease_pb2 as api
from tensorlease.v1 import tensorlease_pb2_grpc

MIB = 1 << 20
BLOCK = 2 * MIB
HOST, CUDA, AUTO = api.MEMORY_KIND_HOST, api.MEMORY_KIND_CUDA, api.MEMORY_KIND_AUTO

# The tensors of the model `simple`.
SHAPE = [1, 16]
SIZE = 64
TENSORS = ("INPUT0", "INPUT1", "OUTPUT0", "OUTPUT1")


class Refused(Exception):
    """Its text is the reason, without "REASON_", and the message."""

    def __init__(self, error):
        super().__init__(error)
        self.error = error

    def __str__(self):
        return f"{api.Reason.Name(self.error.reason).removeprefix('REASON_')}: {self.error.message}"


def span(lease, offset=0, size=SIZE):
    return api.Slice(lease_id=lease.id, offset=offset, byte_size=size)


def side_by_side(lease):
    """Slices for the tensors of `simple`, all in one lease."""
    return {name: span(lease, 256 * index) for index, name in enumerate(TENSORS)}


def laid_out(layout):
    return {tensor.name: tensor.slice for tensor in [*layout.inputs, *layout.outputs]}


class Client:
    """Make it with `cuda.spawn` to use `store`, `load` or `add_sub`, which may call CUDA."""

    def __init__(self, target):
        self._target = target
        self._leases = {}
        self._pointers = {}
        self._calls = []
        self._open_session()

    def resume(self):
        """Goes on with the next daemon, and returns the ids of the leases that survived."""
        self.close()
        return list(self._open_session(resume=self._session).lease_ids)

    def close(self):
        self._channel.close()

    def close_stream(self):
        self._events.cancel()

    def next_loss(self):
        """Waits for the session's next LeasesLost."""
        deadline = threading.Timer(DEADLINE, self.close_stream)
        deadline.start()
        try:
            return next(e.leases_lost for e in self._events if e.HasField("leases_lost"))
        except grpc.RpcError:
            raise TimeoutError("no LeasesLost came") from None
        finally:
            deadline.cancel()

    def begin(self, method, **fields):
        """Starts a call. `finish` waits for the last one that was begun."""
        request = getattr(api, f"{method}Request")(**fields)
        if "session" in request.DESCRIPTOR.fields_by_name:
            request.session = self._session
        self._calls.append(getattr(self._stub, method).future(request, timeout=DEADLINE))

    def finish(self):
        try:
            response = self._calls.pop().result()
        except grpc.RpcError as failure:
            trailer = dict(failure.trailing_metadata()).get("tensorlease-error-bin")
            if trailer is None:
                raise RuntimeError(str(failure)) from None
            raise Refused(api.Error.FromString(trailer)) from None
        if isinstance(response, api.LeaseResponse):
            self._leases |= {lease.id: lease for lease in response.leases}
        return response

    def call(self, method, **fields):
        self.begin(method, **fields)
        return self.finish()

    def status(self):
        return self.call("GetStatus")

    def lease(self, size=BLOCK, memory=CUDA, device=""):
        placement = api.Placement(memory=memory, device=device)
        return self.call("Lease", byte_size=size, placement=placement).leases[0]

    def lease_layout(self, model, memory=CUDA, **fields):
        spec = api.LayoutSpec(model=model, placement={"memory": memory}, **fields)
        return self.call("Lease", layout=spec)

    def release(self, lease):
        if lease.id in self._pointers:
            self._driver.use(lease.device)
            self._driver.close(self._pointers.pop(lease.id))
        self.call("Release", lease_id=lease.id)

    def write(self, where, data):
        self.call("Write", lease_id=where.lease_id, offset=where.offset, data=data)

    def read(self, where):
        return self.call("Read", slice=where).data

    def store(self, where, data):
        """As `write`, but in place."""
        if path := self._leases[where.lease_id].path:
            with open(path, "r+b") as file:
                os.pwrite(file.fileno(), data, where.offset)
        else:
            self._driver.write(self._address(where), data)

    def load(self, where):
        """As `read`, but in place."""
        if path := self._leases[where.lease_id].path:
            with open(path, "rb") as file:
                return os.pread(file.fileno(), where.byte_size, where.offset)
        return self._driver.read(self._address(where), where.byte_size)

    def allocation_size(self, lease):
        return self._driver.size_of(self._address(span(lease)))

    def begin_add_sub(self, slices, frame=0, gate=None):
        for name, array in zip(TENSORS, _add_sub_tensors(frame)[:2], strict=False):
            self.store(slices[name], array.tobytes())
        parameters = gate.parameters if gate else {}
        self.begin(
            "Infer",
            model="simple",
            inputs=[{"name": name, "shape": SHAPE, "slice": slices[name]} for name in TENSORS[:2]],
            outputs=[{"name": name, "slice": slices[name]} for name in TENSORS[2:]],
            parameters={name: {"string_value": text} for name, text in parameters.items()},
        )

    def add_sub(self, slices, frames=1):
        """Runs `simple` on those slices, on new inputs each time, and checks every answer."""
        for frame in range(frames):
            self.begin_add_sub(slices, frame)
            answers = [self.load(output.slice) for output in self.finish().outputs]
            assert answers == [array.tobytes() for array in _add_sub_tensors(frame)[2:]], frame

    def _open_session(self, **fields):
        self._channel = grpc.insecure_channel(self._target, [("grpc.use_local_subchannel_pool", 1)])
        self._stub = tensorlease_pb2_grpc.TensorLeaseServiceStub(self._channel)
        self._events = self._stub.OpenSession(api.OpenSessionRequest(**fields))
        opened = next(self._events).opened
        self._session = opened.session
        return opened

    @functools.cached_property
    def _driver(self):
        return Driver()

    def _address(self, where):
        """Also makes the lease's GPU current."""
        lease = self._leases[where.lease_id]
        self._driver.use(lease.device)
        if lease.id not in self._pointers:
            self._pointers[lease.id] = self._driver.open(lease.cuda_ipc_handle)
        return self._pointers[lease.id] + where.offset


def _add_sub_tensors(frame):
    first = np.arange(16, dtype=np.int32) * 7 + frame
    second = np.full(16, 3 * frame + 1, dtype=np.int32)
    return first, second, first + second, first - second
