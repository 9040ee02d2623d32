"""A client's round trips while another leases or writes a great deal."""

import contextlib
import time
from collections.abc import Callable, Iterator

import tensorlease
from api.lane_wire import LaneWire
from bench import contenders as python
from bench.findings import Findings, Table, Target
from bench.processes import Child, children, family_cpu_clock
from bench.rig import Rig, Settings
from bench.turns import Timing, Turn, line_up, shuffled_rounds, summarise
from bench.workloads import probe
from support import wait_until
from tensorlease.v1 import tensorlease_pb2 as pb

CHUNK_BYTES = 4 << 20
ROUNDS_PER_VISIT = 6
"""A deed takes about a second, so there are fewer rounds than elsewhere."""


class Neighbour:
    def __init__(self, client: tensorlease.Client, wire: LaneWire, size: int, nap: float) -> None:
        self._client, self._wire, self._size, self._nap = client, wire, size, nap
        self._kept = client.lease(size)
        session = wire.start("OpenSession", pb.OpenSessionRequest()).result().opened.session
        leased = wire.start("Lease", pb.LeaseRequest(session=session, byte_size=size)).result()
        self._chunk = pb.WriteRequest(
            session=session, lease_id=leased.leases[0].id, data=bytes(min(CHUNK_BYTES, size))
        )

    def do_nothing(self) -> None:
        time.sleep(self._nap)

    def lease_and_release(self) -> None:
        self._client.lease(self._size).release()
        wait_until(lambda: len(self._client.leases()) == 1, "the lease to be freed")

    def write_in_place(self) -> None:
        for value in range(4):
            self._kept.array().fill(value)

    def write_through_daemon(self) -> None:
        for offset in range(0, self._size - len(self._chunk.data) + 1, CHUNK_BYTES):
            self._chunk.offset = offset
            self._wire.start("Write", self._chunk).result()


ALONE = "does nothing"
DEEDS = {
    ALONE: Neighbour.do_nothing,
    "leases and releases": Neighbour.lease_and_release,
    "writes in place": Neighbour.write_in_place,
    "calls `Write`": Neighbour.write_through_daemon,
}


@contextlib.contextmanager
def neighbour(socket: str, size: int, nap: float) -> Iterator[Callable[[str], None]]:
    with (
        tensorlease.connect(socket, pool_bytes=0) as client,
        contextlib.closing(LaneWire(socket)) as wire,
    ):
        doer = Neighbour(client, wire, size, nap)
        yield lambda deed: DEEDS[deed](doer)


def run(rig: Rig, settings: Settings) -> Findings:
    found = measure(rig, settings)
    ours, amount = found[python.IO_INFER], f"{settings.neighbour_mib:,} MiB"
    ratios = {deed: ours[deed].p99_us / ours[ALONE].p99_us for deed in DEEDS if deed != ALONE}
    rows = [
        [deed, *(f"{each[deed].p50_us:,.0f} / {each[deed].p99_us:,.0f}" for each in found.values())]
        for deed in DEEDS
    ]
    title = f"Beside a neighbour with {amount}: p50 / p99 of 64 B, in microseconds"
    return Findings(
        found,
        [Table(title, ["The neighbour", *found], rows)],
        [Target(f"p99 beside a neighbour with {amount} / alone", "at most", 2, "x", ratios)],
    )


def measure(rig: Rig, settings: Settings) -> dict[str, dict[str, Timing]]:
    # The second goes nowhere near the daemon, so it shows what the machine alone does.
    field = python.chosen(rig, python.IO_INFER, python.KEPT_HTTP)
    visits: dict[tuple[str, str], list[list[float]]] = {
        (name, deed): [] for name in field for deed in DEEDS
    }
    cpu_seconds = dict.fromkeys(visits, 0.0)
    arguments = rig.daemon.socket, settings.neighbour_mib << 20, 8 * settings.turn
    with line_up(field, probe(64)) as turns, children(1, neighbour, *arguments) as [other]:
        other.call(ALONE)
        cpu_clock = family_cpu_clock()
        for name, deed in shuffled_rounds(visits, max(settings.rounds // ROUNDS_PER_VISIT, 1)):
            turns[name](settings.turn)
            before = cpu_clock()
            visits[name, deed].append(times_during(deed, other, turns[name]))
            cpu_seconds[name, deed] += cpu_clock() - before
    return {
        name: {deed: summarise(visits[name, deed], cpu_seconds[name, deed]) for deed in DEEDS}
        for name in field
    }


def times_during(deed: str, other: Child, turn: Turn) -> list[float]:
    other.begin(deed)
    times = turn(0)
    while not other.is_done():
        times += turn(0.002)
    other.result()
    return times
