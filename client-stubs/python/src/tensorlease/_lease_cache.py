"""A session's leases, and the cache that lets idle ones be reused.

When a hold is collected, it is only appended to a queue, in C, so none of our code runs inside the
garbage collector. The queue is drained at the next lease or release, and at every tick. An idle GPU
lease may still have the application's work queued on it, so it is kept until `finish_gpu_work`,
even beyond the cache's limits.
"""

from __future__ import annotations

import contextlib
import mmap
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensorlease import _cuda
from tensorlease._call_socket import CallSocket, UndeliveredError, encode
from tensorlease._connection import Connection
from tensorlease._datatypes import Array
from tensorlease._deadline import NEVER, Deadline
from tensorlease._device_array import DeviceArray, location
from tensorlease._errors import Error, Reason, from_wire
from tensorlease._locking import locked
from tensorlease._region import HOST, Hold, HoldRef, Placement, Region, hold_under
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

_SMALLEST_CLASS = 64 << 10
_LARGEST_ROOMY_CLASS = 32 << 20
_MOST_SLACK = 4
"""An idle lease serves requests down to this fraction of its size."""
_MOST_LENT = 4
NO_ROOM = (Reason.OUT_OF_MEMORY, Reason.QUOTA_EXCEEDED)


class CacheLimits(NamedTuple):
    byte_size: int
    idle_seconds: float


class WaitLimit(NamedTuple):
    """How long a caller waits for a new lease."""

    deadline: Deadline
    for_room: Deadline = NEVER
    """The deadline for waiting for free memory. By default there is no wait."""


def size_class(byte_size: int, *, roomy: bool) -> int:
    """Rounds up by at most an eighth, or if roomy to a power of two, for sizes that vary."""
    step = 1 << (byte_size - 1).bit_length()
    if not roomy or step > _LARGEST_ROOMY_CLASS:
        step = max(step >> 4, 1)
    return max(-(-byte_size // step) * step, _SMALLEST_CLASS if roomy else mmap.PAGESIZE)


class LeaseCache:
    def __init__(
        self,
        connection: Connection,
        token: str,
        limits: CacheLimits,
        explain: Callable[[pb.Error], pb.Error],
    ) -> None:
        self._explain = explain
        self._connection = connection
        self._token = token
        self._limits = limits
        self._lock = threading.RLock()
        self._regions: dict[int, Region] = {}
        self._idle: dict[int, Region] = {}
        """Oldest first."""
        self._returned: deque[HoldRef] = deque()
        self._times_listed = 0
        self._unreleased: deque[int] = deque()
        """Host leases that were unmapped after the connection had closed."""
        self._askers: set[object] = set()
        """The calls for a lease that are under way."""
        self._short_of_room: set[object] = set()
        """The calls for a lease during which the daemon ran short of memory."""

    def take(
        self, placement: Placement, byte_size: int, limit: WaitLimit, *, for_caller: bool
    ) -> Hold:
        """Holds an idle lease that fits, or else a new one.

        A lease for the caller is zeroed. One for `model.infer` is not, and is rounded up more.
        """
        if hold := self.take_idle(placement, byte_size, for_caller=for_caller):
            return hold
        if placement != HOST:
            self.finish_gpu_work()
        if self._idle or self._returned:
            self.tidy()
        hold = self._take_new(placement, byte_size, limit, roomy=not for_caller)
        hold.region.warm_up(byte_size)
        return hold

    def take_idle(self, placement: Placement, byte_size: int, *, for_caller: bool) -> Hold | None:
        # While the daemon is away, the cache may be that of a session that is gone.
        if self._connection.away_since is not None:
            return None
        if hold := self._take_best_fit(placement, byte_size):
            hold.region.reclaim()
            if for_caller:
                hold.region.zero()
        return hold

    def locate(self, array: Array | DeviceArray) -> tuple[Hold, int] | None:
        """The hold and offset of an array that lies, packed, in a lease of this session."""
        if isinstance(array, DeviceArray):
            address = location(array)[1]
            hold = self._gpu_hold_at(address, array.nbytes)
        else:
            hold = hold_under(array)
            if hold is None or not (array.flags.c_contiguous and array.flags.aligned):
                return None
            address = array.ctypes.data
        if hold is None or self._regions.get(hold.region.id) is not hold.region:
            return None
        return hold, address - hold.region.address

    @locked
    def lend(self, region: Region) -> bool:
        """Whether a result may be a view of this lease. If many are, later ones are copies."""
        self._shelve_returned()
        if sum(other.lent for other in self._regions.values()) < _MOST_LENT:
            region.lent = True
        return region.lent

    def finish_gpu_work(self) -> None:
        """Makes idle GPU leases releasable. Call it only from an application's call."""
        self._shelve()
        _cuda.do_what_was_put_off()

    def trim(self) -> bool:
        """Gives back every idle lease. Says whether there was one."""
        return self._keep_only(0)

    def make_room(self) -> None:
        """Empties the cache, and caches nothing until our own lease calls are answered."""
        self._short_of_room.update(self._askers)
        self.trim()

    def tidy(self) -> None:
        """Gives back the idle leases that are too old, too many or unfit for reuse."""
        self._short_of_room.intersection_update(self._askers)
        self._keep_only(0 if self._short_of_room else self._limits.byte_size)

    def release(self, lease_id: int, *, on_gpu: bool = False) -> None:
        try:
            self._connection.tell("Release", self._release_request(lease_id))
        except Error:
            # The daemon keeps GPU memory and a failed ensemble's inputs until we release them, even
            # after the session has ended.
            if on_gpu:
                self._release_after_closing(lease_id)
            else:
                self._unreleased.append(lease_id)

    def finish_releasing(self) -> None:
        """Gives back the host leases that closing unmapped. It blocks, so `close` does not wait."""
        while self._unreleased:
            self._release_after_closing(self._unreleased.popleft())

    def mark_lost(self, lease_ids: Iterable[int], why: pb.Error) -> None:
        for lease_id in lease_ids:
            if region := self._regions.get(lease_id):
                region.lost = why
                region.reusable = False

    def list_for_resuming(self) -> set[int]:
        """The leases that the next daemon is to keep. It releases all others."""
        self._times_listed += 1
        return self.ids()

    def serves_requests(self) -> bool:
        """Whether any lease will come back once its request has settled."""
        self._shelve()
        return any(region.serves_request for region in self._regions.copy().values())

    def is_idle(self, lease_id: int) -> bool:
        return lease_id in self._idle

    def ids(self) -> set[int]:
        return set(self._regions.copy())

    def gpu_ids(self) -> set[int]:
        return {region.id for region in self._regions.copy().values() if region.gpu}

    def before_fork(self) -> None:
        """Keeps the leases in use from being reused, since a forked child can see them."""
        for region in self._regions.copy().values():
            if region.hold_ref is not None and region.hold_ref() is not None:
                region.reusable = False

    def disown(self) -> None:
        """Forgets the host leases, which stay mapped for as long as they have views."""
        for region in self._regions.copy().values():
            if region.gpu is None:
                region.hold_ref = None
                self._regions.pop(region.id, None)
                self._idle.pop(region.id, None)

    def _release_request(self, lease_id: int) -> bytes:
        return pb.ReleaseRequest(session=self._token, lease_id=lease_id).SerializeToString()

    def _release_after_closing(self, lease_id: int) -> None:
        frame = Frame(call=1, method="Release", request=self._release_request(lease_id))
        gone = contextlib.suppress(OSError, EOFError, UndeliveredError)
        with gone, (own := CallSocket(self._connection.path)).socket:
            own.exchange(encode(frame))

    @locked
    def _add(self, region: Region) -> Hold:
        self._regions[region.id] = region
        return self._hold(region)

    @locked
    def _shelve(self) -> None:
        self._shelve_returned()

    def _keep_only(self, room: int) -> bool:
        unwanted = self._take_unwanted(room, time.monotonic() - self._limits.idle_seconds)
        for region in unwanted:
            with contextlib.suppress(Error):  # A GPU that has failed cannot even close a handle.
                region.close()
            self.release(region.id, on_gpu=region.gpu is not None)
        return bool(unwanted)

    @locked
    def _take_unwanted(self, room: int, expired: float) -> list[Region]:
        unwanted = []
        self._shelve_returned()
        for region in reversed(list(self._idle.values())):
            if region.has_foreign_work():
                continue
            if region.reusable and region.idle_since > expired and region.byte_size <= room:
                room -= region.byte_size
            else:
                del self._idle[region.id], self._regions[region.id]
                region.hold_ref = None
                unwanted.append(region)
        return unwanted

    @locked
    def _take_best_fit(self, placement: Placement, byte_size: int) -> Hold | None:
        limit = max(byte_size * _MOST_SLACK, _SMALLEST_CLASS)
        best = None
        self._shelve_returned()
        for region in self._idle.values():
            fits = byte_size <= region.byte_size <= limit
            if fits and region.reusable and region.placement == placement:
                best, limit = region, region.byte_size
        if best is None:
            return None
        hold = self._hold(best)
        del self._idle[best.id]
        return hold

    def _take_new(
        self, placement: Placement, byte_size: int, limit: WaitLimit, *, roomy: bool
    ) -> Hold:
        # Rounding up must never be the cause of a wait or a refusal.
        size = size_class(byte_size, roomy=roomy) if limit.for_room is NEVER else byte_size
        try:
            return self._lease(placement, size, limit)
        except Error as error:
            if error.reason not in NO_ROOM or not (self.trim() or size > byte_size):
                raise
        return self._lease(placement, byte_size, limit)

    def _hold(self, region: Region) -> Hold:
        hold = Hold(region)
        hold_ref = HoldRef(hold, self._returned.append)
        hold_ref.region = region
        region.hold_ref = hold_ref
        return hold

    def _shelve_returned(self) -> None:
        while self._returned:
            hold_ref = self._returned[0]
            region = getattr(hold_ref, "region", None)
            if region is not None and region.hold_ref is hold_ref:
                region.lent = region.serves_request = False
                region.note_unused()
                region.idle_since = time.monotonic()
                self._idle[region.id] = region
            self._returned.popleft()

    def _lease(self, placement: Placement, byte_size: int, limit: WaitLimit) -> Hold:
        """Asks again if the session was resumed meanwhile.

        The list of leases to keep may have missed this one, if it was not mapped in time.
        """
        while True:
            times_listed = self._times_listed
            info = self._ask(placement, byte_size, limit)
            try:
                hold = self._map(info, placement)
            except Error as error:
                if times_listed != self._times_listed:
                    continue
                if placement[0] != pb.MEMORY_KIND_AUTO or info.memory != pb.MEMORY_KIND_CUDA:
                    raise
                hold = self._lease(HOST, byte_size, limit)
                hold.region.placement, hold.region.fallback_reason = placement, str(error)
            if times_listed == self._times_listed:
                return hold
            hold.region.reusable = False
            del hold
            self.tidy()

    def _map(self, info: pb.LeaseInfo, placement: Placement) -> Hold:
        """If that fails, the lease is given back."""
        try:
            region = Region(info, placement)
        except BaseException:
            self.release(info.id)
            raise
        return self._add(region)

    def _ask(self, placement: Placement, byte_size: int, limit: WaitLimit) -> pb.LeaseInfo:
        request = pb.LeaseRequest(session=self._token, byte_size=byte_size, register_meanwhile=True)
        if placement != HOST:
            request.placement.memory, request.placement.device = placement
        if limit != (NEVER, NEVER):
            request.timeout_us, request.wait_us = map(Deadline.micros_left, limit)
        asker = object()
        try:
            self._askers.add(asker)
            answer = self._connection.exchange("Lease", request.SerializeToString(), limit.deadline)
        finally:
            self._askers.discard(asker)
        if answer.HasField("error"):
            raise from_wire(self._explain(answer.error))
        return pb.LeaseResponse.FromString(answer.reply).leases[0]

    def _gpu_hold_at(self, address: int, byte_size: int) -> Hold | None:
        for region in self._regions.copy().values():
            inside = region.address <= address <= region.address + region.byte_size - byte_size
            if inside and region.gpu is not None and region.hold_ref is not None:
                return region.hold_ref()
        return None
