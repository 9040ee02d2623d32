"""A client process for tests to kill: `mortal.py SOCKET FRAMING STATE [GATE]`.

It gets into the state, prints a line, and waits for its standard input to close.
"""

import contextlib
import os
import stat
import subprocess
import sys

from api.client import MIB, Client


def connect(socket_path, framing):
    # Only a process that has never loaded gRPC may fork.
    if framing == "grpc":
        from api.grpc_wire import GrpcWire as Wire
    else:
        from api.lane_wire import LaneWire as Wire
    return Client(Wire(socket_path)).open_session("mortal")


def sockets():
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                yield descriptor


def leave_a_child_holding_the_connection(framing):
    if framing == "grpc":
        subprocess.Popen(["cat"], pass_fds=list(sockets()))
    elif os.fork() == 0:
        sys.stdin.read()
        os._exit(0)


def main(socket_path, framing, state, gate=""):
    client = connect(socket_path, framing)
    lease = client.lease()
    client.assert_works(lease)
    if state == "leasing":
        for _ in range(16):
            client.start("Lease", byte_size=16 * MIB)
    elif state == "inferring":
        client.start_infer("slow", **lease.io(1), parameters={"gate": gate})
    elif state == "in a sequence":
        client.infer("running_sum", {"INPUT0": [5]}, sequence={"id": 1}, sequence_start=True)
    elif state == "with a child":
        leave_a_child_holding_the_connection(framing)
    print("ready", flush=True)
    sys.stdin.read()
    client.assert_works(lease)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
