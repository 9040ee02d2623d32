"""The least that makes the API's messages pleasant to write. It checks and retries nothing."""

import contextlib
import mmap
import os
from pathlib import Path

from api.tensors import assert_same, decode, describe, encode, inline
from api.wire import Refusal, request_type
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

KIB = 1024
MIB = 1024 * KIB
SECOND_US = 1_000_000
PARAMETER_FIELDS = {
    bool: "bool_value",
    int: "int_value",
    float: "double_value",
    str: "string_value",
}


class Lease:
    """A mapped lease. A request made by `io` has four INT32 at `offset`, and gets four 64 later."""

    def __init__(self, info):
        self.info = info
        self.id = info.id
        self.path = Path(info.path)
        descriptor = os.open(info.path, os.O_RDWR)
        self.memory = mmap.mmap(descriptor, info.byte_size)
        os.close(descriptor)

    def slice(self, offset=0, byte_size=None):
        if byte_size is None:
            byte_size = self.info.byte_size - offset
        return pb.Slice(lease_id=self.id, offset=offset, byte_size=byte_size)

    def put(self, name, values, offset=0):
        """Writes an input, and returns the tensor that names it."""
        data = encode(values)
        self.memory[offset : offset + len(data)] = data
        return describe(name, values, slice=self.slice(offset, len(data)))

    def room(self, name, offset=0, byte_size=None):
        return pb.RequestedOutput(name=name, slice=self.slice(offset, byte_size))

    def io(self, value, offset=0):
        return {
            "inputs": [self.put("INPUT0", [value] * 4, offset)],
            "outputs": [self.room("OUTPUT0", offset + 64, 16)],
        }

    def holds_output(self, value, offset=0):
        return self.memory[offset + 64 : offset + 80] == encode([value] * 4)


class Result(dict):
    """A response's outputs by name, copied out of wherever they lie."""

    def __init__(self, response, leases):
        self.response = response
        self.tensors = {tensor.name: tensor for tensor in response.outputs}
        self.parameters = {
            name: getattr(parameter, parameter.WhichOneof("value"))
            for name, parameter in response.parameters.items()
        }
        for tensor in response.outputs:
            data = tensor.data
            if tensor.HasField("slice"):
                where = tensor.slice
                data = leases[where.lease_id].memory[where.offset : where.offset + where.byte_size]
            self[tensor.name] = decode(tensor, data)


class Client:
    """Makes calls on a wire, filling in the session's token wherever a request has none."""

    def __init__(self, wire):
        self.wire = wire
        self.token = ""
        self.leases = {}
        self.requests_bound_to_grpc = 0

    def open_session(self, name="", resume=""):
        self.events = self.start("OpenSession", name=name, resume=resume)
        self.opened = next(self.events).opened
        self.token = self.opened.session
        return self

    def resume(self, earlier):
        """Goes on with the session and the mappings of a client whose daemon has gone."""
        self.open_session(resume=earlier.token)
        self.leases = earlier.leases
        return self

    def close(self):
        self.wire.close()
        for lease in self.leases.values():
            lease.memory.close()

    def start(self, method, **fields):
        message = request_type(method)
        if "session" in message.DESCRIPTOR.fields_by_name:
            fields.setdefault("session", self.token)
        return self.wire.start(method, message(**fields))

    def call(self, method, **fields):
        return self.start(method, **fields).result()

    def map(self, info):
        self.leases[info.id] = Lease(info)
        return self.leases[info.id]

    def lease(self, byte_size=4 * KIB):
        (info,) = self.call("Lease", byte_size=byte_size).leases
        return self.map(info)

    def release(self, lease):
        self.leases.pop(lease.id).memory.close()
        self.call("Release", lease_id=lease.id)

    def request(self, model, inputs=(), outputs=(), parameters=None, **fields):
        """An InferRequest. A dict of inputs travels inline; an output may be just a name."""
        if isinstance(inputs, dict):
            inputs = [inline(name, values) for name, values in inputs.items()]
        fields.setdefault("session", self.token)
        request = pb.InferRequest(
            model=model,
            inputs=inputs,
            outputs=[pb.RequestedOutput(name=it) if isinstance(it, str) else it for it in outputs],
            parameters={name: as_parameter(value) for name, value in (parameters or {}).items()},
            **fields,
        )
        # For a sequence that it has to end, the daemon sends a request of its own.
        self.requests_bound_to_grpc += is_bound_to_grpc(request) + request.sequence_start
        return request

    def start_infer(self, *args, **fields):
        return self.wire.start("Infer", self.request(*args, **fields))

    def submit(self, *args, **fields):
        """Starts a request that is going to wait, and returns once the daemon has it."""
        before = self.session_status().in_flight
        call = self.start_infer(*args, **fields)
        wait_until(lambda: self.session_status().in_flight > before, "the request to arrive")
        return call

    def hold(self, gate, *args, **fields):
        """Starts a request, and returns once it stands at the gate inside its model."""
        before = gate.arrivals
        call = self.start_infer(*args, parameters=gate.parameters, **fields)
        gate.wait_for_arrival(before + 1)
        return call

    def finish(self, call):
        return self.read(call.result())

    def read(self, response):
        for info in response.leases:
            self.map(info)
        return Result(response, self.leases)

    def infer(self, *args, **fields):
        return self.finish(self.start_infer(*args, **fields))

    def stream(self, *args, **fields):
        return self.start("InferStream", request=self.request(*args, **fields))

    def assert_works(self, lease=None):
        """One request through a lease gives the right answer."""
        lease = lease or self.lease()
        value = int.from_bytes(os.urandom(3), "little")
        assert_same(self.infer("echo", **lease.io(value))["OUTPUT0"], [value] * 4)
        assert lease.holds_output(value)

    def status(self):
        return self.call("GetStatus")

    def session_status(self):
        return find(self.status().sessions, self.opened.session_id)

    def lease_status(self, lease):
        return find(self.status().leases, lease.id)

    def sent_upstream(self):
        counters = self.status().counters
        return counters.grpc_requests + counters.http_requests + counters.stream_requests


def find(entries, wanted_id):
    return next((entry for entry in entries if entry.id == wanted_id), None)


def as_parameter(value):
    if isinstance(value, pb.Parameter):
        return value
    return pb.Parameter(**{PARAMETER_FIELDS[type(value)]: value})


def is_bound_to_grpc(request):
    """Whether a request goes to Triton's gRPC port even when the HTTP port is in use."""
    return (
        request.HasField("sequence")
        or any(parameter.HasField("double_value") for parameter in request.parameters.values())
        or any(output.classification for output in request.outputs)
        or sum(len(tensor.data) for tensor in request.inputs) > 256 * KIB
    )


@contextlib.contextmanager
def refused(reason, *mentions):
    """Expects a refusal whose message has each of `mentions`. Afterwards the value is its Error."""
    error = pb.Error()
    try:
        yield error
    except Refusal as refusal:
        assert refusal.reason == reason, refusal
        assert refusal.error.message
        for mention in mentions:
            assert str(mention) in refusal.error.message
        error.CopyFrom(refusal.error)
    else:
        raise AssertionError(f"the call succeeded, and should have failed with {reason}")
