"""Sessions that hold leases and do nothing, by the hundred in one process."""

import contextlib
import resource
from collections.abc import Callable, Iterator

from api.lane_wire import LaneWire
from tensorlease.v1 import tensorlease_pb2 as pb

LEASE_BYTES = 4096


@contextlib.contextmanager
def idle_sessions(socket: str, leases_each: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that opens so many sessions, each on a connection of its own."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def open_sessions(count: int) -> None:
        for _ in range(count):
            wire = stack.enter_context(contextlib.closing(LaneWire(socket)))
            opened = wire.start("OpenSession", pb.OpenSessionRequest(name="idle")).result().opened
            request = pb.LeaseRequest(session=opened.session, byte_size=LEASE_BYTES)
            for call in [wire.start("Lease", request) for _ in range(leases_each)]:
                call.result()

    with contextlib.ExitStack() as stack:
        yield open_sessions
