"""Runs `simple` with only the generated gRPC stubs and mmap, as a client in any language would."""

import mmap
import os
import struct

import grpc

from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.tensorlease_pb2_grpc import TensorLeaseServiceStub

SIXTEEN_INTS = struct.Struct("<16i")
INPUTS = {"INPUT0": list(range(16)), "INPUT1": [1] * 16}


def main() -> None:
    path = os.environ.get("TENSORLEASE_SOCKET", "/run/tensorlease/tensorlease.sock")
    with grpc.insecure_channel(f"unix:{path}") as channel:
        daemon = TensorLeaseServiceStub(channel)  # type: ignore[no-untyped-call]

        # The session, with all that it holds, lasts for as long as this stream.
        events = daemon.OpenSession(pb.OpenSessionRequest(name="grpc-only"))
        session = next(events).opened.session

        leased = daemon.Lease(pb.LeaseRequest(session=session, layout={"model": "simple"}))
        lease, layout = leased.leases[0], leased.layout
        with open(lease.path, "r+b") as file, mmap.mmap(file.fileno(), lease.byte_size) as memory:
            request = pb.InferRequest(session=session, model="simple")
            for tensor in layout.inputs:
                SIXTEEN_INTS.pack_into(memory, tensor.slice.offset, *INPUTS[tensor.name])
                request.inputs.add(name=tensor.name, shape=tensor.shape, slice=tensor.slice)
            for tensor in layout.outputs:
                request.outputs.add(name=tensor.name, slice=tensor.slice)

            for tensor in daemon.Infer(request).outputs:
                print(tensor.name, list(SIXTEEN_INTS.unpack_from(memory, tensor.slice.offset)))

        daemon.Release(pb.ReleaseRequest(session=session, lease_id=lease.id))
        events.cancel()


if __name__ == "__main__":
    main()
