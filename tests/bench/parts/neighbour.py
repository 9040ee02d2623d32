"""A client's round trips while another leases or writes a great deal.

The neighbour leases and releases memory, fills it in place, or fills it through the daemon. We
measure latency while it is idle, then while it works, and take the median ratio over such pairs.
tritonclient beside the same neighbour shows how much is due to the machine.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import ArrayLike

import tensorlease
from api.lane_wire import LaneWire, framed
from bench import contenders as python
from bench.findings import Findings, Table, Target
from bench.processes import Child, children
from bench.rig import Rig, Settings
from bench.turns import Turn, line_up, shuffled_rounds
from bench.workloads import probe
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

CHUNK_BYTES = 4 << 20
FILLS = 16
WRITE_CALL = 1000
ROUNDS_PER_VISIT = 4
"""A deed takes about a second, so there are fewer rounds than elsewhere."""

Visit = tuple[list[float], list[float]]
"""A client's times while the neighbour does nothing, and then during its deed."""


@functools.cache
def head_of_write(request_bytes: int) -> bytes:
    """The bytes of its frame that come before the request."""
    frame = Frame(call=WRITE_CALL, method="Write", request=bytes(request_bytes))
    return framed(frame.SerializeToString())[:-request_bytes]


class Neighbour:
    def __init__(self, client: tensorlease.Client, wire: LaneWire, size: int, nap: float) -> None:
        self._client, self._wire, self._size, self._nap = client, wire, size, nap
        self._kept = client.lease(size)
        session = wire.start("OpenSession", pb.OpenSessionRequest()).result().opened.session
        leased = wire.start("Lease", pb.LeaseRequest(session=session, byte_size=size)).result()
        self._chunk_bytes = min(CHUNK_BYTES, size)
        self._write = pb.WriteRequest(
            session=session, lease_id=leased.leases[0].id, data=bytes(self._chunk_bytes)
        ).SerializeToString()

    def do_nothing(self) -> None:
        time.sleep(self._nap)

    def lease_and_release(self) -> None:
        self._client.lease(self._size).release()
        wait_until(lambda: len(self._client.leases()) == 1, "the lease to be freed")

    def write_in_place(self) -> None:
        for value in range(FILLS):
            self._kept.array().fill(value)

    def write_through_daemon(self) -> None:
        """As fast as the daemon takes it: the chunk is serialised once, and never copied here."""
        for offset in range(0, self._size - self._chunk_bytes + 1, self._chunk_bytes):
            # Messages merge when they are joined.
            place = pb.WriteRequest(offset=offset).SerializeToString()
            for piece in head_of_write(len(self._write) + len(place)), self._write, place:
                self._wire.socket.sendall(piece)
            if not (answer := self._wire.receive(WRITE_CALL)).HasField("reply"):
                raise RuntimeError(f"a Write failed: {answer}")


DEEDS = {
    "leases and releases": Neighbour.lease_and_release,
    "writes in place": Neighbour.write_in_place,
    "calls `Write`": Neighbour.write_through_daemon,
}


@contextlib.contextmanager
def neighbour(socket: str, size: int, nap: float) -> Iterator[Callable[[str | None], None]]:
    with (
        tensorlease.connect(socket, pool_bytes=0) as client,
        contextlib.closing(LaneWire(socket)) as wire,
    ):
        doer = Neighbour(client, wire, size, nap)
        yield lambda deed: DEEDS[deed](doer) if deed else doer.do_nothing()


@dataclass
class Disturbance:
    alone_p99_us: float
    p50_us: float
    p99_us: float
    worst_us: float
    ratio: float
    """The median over the visits of p99 during the deed, over p99 just before it."""


def run(rig: Rig, settings: Settings) -> Findings:
    found = measure(rig, settings)
    amount = f"{settings.neighbour_mib:,} MiB"
    rows = [
        [f"{name}: {deed}", *(f"{us:,.0f}" for us in astuple(row)[:-1]), f"{row.ratio:.2f}"]
        for name, by_deed in found.items()
        for deed, row in by_deed.items()
    ]
    title = f"64 B beside a neighbour with {amount}, in microseconds"
    header = ["The client: the neighbour", "p99 alone", "p50", "p99", "Worst", "p99 / alone"]
    ratios = {deed: row.ratio for deed, row in found[python.IO_INFER].items()}
    return Findings(
        found,
        [Table(title, header, rows)],
        [Target(f"p99 beside a neighbour with {amount} / alone", "at most", 2, "x", ratios)],
        sentences=[
            f"While another process leases or writes {amount}, the p99 of a small `io.infer` is up "
            f"to {max(ratios.values()):.1f} times its usual one. That of a kept region is up to "
            f"{max(row.ratio for row in found[python.KEPT_HTTP].values()):.1f} times."
        ],
    )


def measure(rig: Rig, settings: Settings) -> dict[str, dict[str, Disturbance]]:
    # The second goes nowhere near the daemon, so it shows what the machine alone does.
    field = python.chosen(rig, python.IO_INFER, python.KEPT_HTTP)
    visits: dict[tuple[str, str], list[Visit]] = {
        (name, deed): [] for name in field for deed in DEEDS
    }
    arguments = rig.daemon.socket, settings.neighbour_mib << 20, 10 * settings.turn
    with line_up(field, probe(64)) as turns, children(1, neighbour, *arguments) as [other]:
        other.call(None)
        for name, deed in shuffled_rounds(visits, max(settings.rounds // ROUNDS_PER_VISIT, 1)):
            turns[name](settings.turn)
            alone = times_during(None, other, turns[name])
            visits[name, deed].append((alone, times_during(deed, other, turns[name])))
    return {name: {deed: disturbance(visits[name, deed]) for deed in DEEDS} for name in field}


def disturbance(visits: list[Visit]) -> Disturbance:
    alone, during = (np.concatenate(times) for times in zip(*visits, strict=True))
    ratio = statistics.median(p99(after) / p99(before) for before, after in visits)
    return Disturbance(p99(alone), float(np.median(during)), p99(during), during.max(), ratio)


def p99(times: ArrayLike) -> float:
    return float(np.percentile(np.asarray(times), 99))


def times_during(deed: str | None, other: Child, turn: Turn) -> list[float]:
    other.begin(deed)
    times = turn(0)
    while not other.is_done():
        times += turn(0.002)
    other.result()
    return times
