"""One session: the token, leases and requests that go together. It may be resumed many times.

Whatever names a lease refers to the `Session` that has it. So when a session is gone, its ids and
its memory go out of use with it, and never meet those of the next.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Iterable
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from tensorlease._errors import Reason, failure, from_wire
from tensorlease._future import Future
from tensorlease._lane import Lane
from tensorlease._pins import SETTLING, Pins
from tensorlease._pool import Pool, PoolLimits
from tensorlease._region import Hold
from tensorlease._waiting import Deadline, may_wait_for_lease
from tensorlease.v1 import tensorlease_pb2 as pb

M = TypeVar("M", bound=Message)

Holds = tuple[Hold, ...] | pb.Error
"""A lease's holds, or why it has them no more."""
RELEASED = pb.Error(reason=pb.REASON_LEASE_UNKNOWN, message="this lease has been released")
_NOT_ADOPTED = pb.Error(
    reason=pb.REASON_LEASE_LOST,
    message="this lease did not survive a restart of the daemon. Release it and lease anew.",
)


class Tenant(Protocol):
    """Something of the application's that keeps holds."""

    def _notice_loss(self) -> None:
        """Lets go of the memory that is lost, so that only views keep it mapped."""


def loss_among(holds: Holds) -> pb.Error | None:
    if not isinstance(holds, tuple):
        return None
    return next((hold.region.lost for hold in holds if hold.region.lost is not None), None)


class Session:
    def __init__(self, lane: Lane, opened: pb.SessionOpened, limits: PoolLimits) -> None:
        self.lane = lane
        self.id = opened.session_id
        self.token = opened.session
        self.pins = Pins(lane, self.token)
        self.pool = Pool(lane, self.token, limits, self.explain)
        self.end: pb.Error | None = None
        """Why its leases can be used no more, once that is so."""
        self._tenants: weakref.WeakValueDictionary[int, Tenant] = weakref.WeakValueDictionary()

    def call(
        self,
        method: str,
        request: Message,
        response: type[M],
        deadline: Deadline,
        *,
        in_order: bool = False,
    ) -> M:
        exchange = self.lane.exchange_in_order if in_order else self.lane.exchange
        answer = exchange(method, request.SerializeToString(), deadline)
        if answer.HasField("error"):
            raise from_wire(self.explain(answer.error))
        return response.FromString(answer.reply)

    def explain(self, error: pb.Error) -> pb.Error:
        """A daemon says only that it does not know the token. We may know why."""
        if error.reason == pb.REASON_SESSION_UNKNOWN and error.outcome != pb.OUTCOME_UNKNOWN:
            return self.end or error
        return error

    def is_inherited(self) -> bool:
        return self.lane.pid != os.getpid()

    def is_superseded(self) -> bool:
        """Whether the client has gone on with another session."""
        return self.end is not None and self.lane.end is None and not self.is_inherited()

    def check(self, what: str) -> None:
        """Raises unless `what`, a thing of this session, can still be used by this process."""
        if self.lane.pid != os.getpid():
            raise failure(
                Reason.SESSION_UNKNOWN,
                f"this {what} belongs to process {self.lane.pid}, from which this one was forked. "
                "Make a new one here.",
            )
        if (end := self.lane.end or self.end) is not None:
            raise from_wire(end)

    def check_holds(self, holds: Holds) -> tuple[Hold, ...]:
        """Returns a lease's holds, if they can be used."""
        self.check("lease")
        if not isinstance(holds, tuple):
            raise from_wire(holds)
        for hold in holds:
            if hold.region.lost is not None:
                raise from_wire(hold.region.lost)
        return holds

    def settle(
        self, holds: Iterable[Hold], deadline: Deadline, *, abandoned_only: bool = False
    ) -> None:
        """Waits until the requests that use these leases can touch them no more."""
        for hold in holds:
            if hold.region.pins:
                self._wait(self.pins.watch([hold], abandoned_only=abandoned_only), deadline)
            if hold.region.private is not None:
                hold.region.share()

    def make_writable(self, hold: Hold) -> bool:
        """Readies a lease for the caller, without waiting for a request that was abandoned.

        It does wait for those that are still expected, whose outputs the views must show.
        Returns False for a GPU lease that Triton may still use, since it cannot be made private.
        """
        region = hold.region
        if region.pins:
            self._wait(self.pins.watch_callers(hold), None)
        if not region.pins:
            region.share()
        elif region.gpu is None:
            region.make_private()
        else:
            return False
        return True

    def tidy(self) -> None:
        if not self.is_inherited():
            self.pool.tidy()

    def add_tenant(self, tenant: Tenant) -> None:
        self._tenants[id(tenant)] = tenant

    def lose(self, lease_ids: Iterable[int], why: pb.Error) -> None:
        self.pool.mark_lost(lease_ids, why)
        for reference in self._tenants.valuerefs():
            if (tenant := reference()) is not None:
                tenant._notice_loss()
        self.pool.tidy()

    def interrupt(self) -> None:
        """The daemon has gone, and its GPU memory with it."""
        self.lose(self.pool.gpu_ids(), _NOT_ADOPTED)
        self.pins.tick()

    def resume(self, surviving: Collection[int]) -> None:
        self.lose(self.pool.ids().difference(surviving), _NOT_ADOPTED)
        self.pool.note_strays(surviving)
        self.pins.tick()

    def finish(self, why: pb.Error, *, is_lost: bool) -> None:
        self.end = why
        self.pins.close(why)
        # No host lease can be used any more, so only views may keep one mapped.
        self.lose(self.pool.ids() - (set() if is_lost else self.pool.gpu_ids()), why)
        self.pool.trim()
        self.pool.disown()

    def _wait(self, watch: Future[None], deadline: Deadline) -> None:
        try:
            if not (watch.done() or may_wait_for_lease.get()):
                message = "an earlier request may still touch this lease. Await its settle() first."
                raise failure(Reason.SLICE_BUSY, message)
            self.lane.wait(watch, deadline, SETTLING)
        finally:
            watch.cancel()
