"""One session: the token, leases and requests that go together. It may be resumed many times.

Everything that uses a lease refers to its `Session`. So the lease ids and memory of an ended
session are never confused with those of the next.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Iterable
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from tensorlease._connection import Connection
from tensorlease._deadline import NEVER, Deadline
from tensorlease._errors import Reason, failure, from_wire
from tensorlease._future import Future
from tensorlease._lease_cache import CacheLimits, LeaseCache
from tensorlease._pending import SETTLING, PendingRequest, PendingRequests
from tensorlease._region import Hold
from tensorlease._scratch_leases import ScratchLeases
from tensorlease.v1 import tensorlease_pb2 as pb

M = TypeVar("M", bound=Message)

Holds = tuple[Hold, ...] | pb.Error
"""A lease's holds, or the error that explains why it has none."""
RELEASED = pb.Error(reason=pb.REASON_LEASE_UNKNOWN, message="this lease has been released")
_NOT_ADOPTED = pb.Error(
    reason=pb.REASON_LEASE_LOST,
    message="this lease did not survive a restart of the daemon. Release it and lease anew.",
)


class LeaseUser(Protocol):
    """An object of the application's, such as a lease or a ring, that keeps holds."""

    def _notice_loss(self) -> None:
        """Lets go of the memory that is lost, so that only views keep it mapped."""


class OpenSequence(Protocol):
    model: str
    key: pb.Sequence


def loss_among(holds: Holds) -> pb.Error | None:
    if not isinstance(holds, tuple):
        return None
    return next((hold.region.lost for hold in holds if hold.region.lost is not None), None)


class Session:
    def __init__(
        self, connection: Connection, opened: pb.SessionOpened, limits: CacheLimits
    ) -> None:
        self.connection = connection
        self.id = opened.session_id
        self.token = opened.session
        self.pending = PendingRequests(connection, self.token)
        self.cache = LeaseCache(connection, self.token, limits, self.explain)
        self.scratch = ScratchLeases(self.cache, connection)
        self.end: pb.Error | None = None
        """Why the session ended, if it has."""
        self._users: weakref.WeakValueDictionary[int, LeaseUser] = weakref.WeakValueDictionary()
        self._sequences: weakref.WeakValueDictionary[int, OpenSequence]
        self._sequences = weakref.WeakValueDictionary()

    def call(
        self,
        method: str,
        request: Message,
        response: type[M],
        deadline: Deadline,
        *,
        in_order: bool = False,
    ) -> M:
        exchange = self.connection.exchange_in_order if in_order else self.connection.exchange
        answer = exchange(method, request.SerializeToString(), deadline)
        if answer.HasField("error"):
            raise from_wire(self.explain(answer.error))
        return response.FromString(answer.reply)

    def explain(self, error: pb.Error) -> pb.Error:
        """Replaces the daemon's SESSION_UNKNOWN with the real cause, if we know it."""
        if error.reason == pb.REASON_SESSION_UNKNOWN and error.outcome != pb.OUTCOME_UNKNOWN:
            return self.end or error
        return error

    def cancel(self, request: PendingRequest) -> None:
        """Cancels a request on the shared socket. Its last frame says whether it has settled."""
        if not self.is_inherited():
            self.pending.give_up(request)
            self.connection.cancel(request.call)

    def is_inherited(self) -> bool:
        return self.connection.pid != os.getpid()

    def is_superseded(self) -> bool:
        """Whether the client has replaced this session with a new one."""
        return self.end is not None and self.connection.end is None and not self.is_inherited()

    def check(self, what: str) -> None:
        """Raises unless `what`, a thing of this session, can still be used by this process."""
        if self.connection.pid != os.getpid():
            raise failure(
                Reason.SESSION_UNKNOWN,
                f"this {what} belongs to process {self.connection.pid}, from which this one was "
                "forked. Make a new one here.",
            )
        if (end := self.connection.end or self.end) is not None:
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
        self,
        holds: Iterable[Hold],
        deadline: Deadline,
        *,
        abandoned_only: bool = False,
        may_wait: bool = True,
    ) -> None:
        """Waits until the requests that use these leases can touch them no more."""
        for hold in holds:
            if hold.region.pins:
                watch = self.pending.watch([hold], abandoned_only=abandoned_only)
                self._wait(watch, deadline, may_wait)
            if hold.region.private is not None:
                hold.region.share()

    def make_writable(self, hold: Hold, *, may_wait: bool) -> bool:
        """Readies a lease for the caller, without waiting for a request that was abandoned.

        It does wait for requests whose callers are still waiting, because the views must show their
        outputs. Returns False for a GPU lease that Triton may still use, since that cannot be
        remapped to a private copy.
        """
        region = hold.region
        if region.pins:
            self._wait(self.pending.watch_callers(hold), NEVER, may_wait)
        if not region.pins:
            region.share()
        elif region.gpu is None:
            region.make_private()
        else:
            return False
        return True

    def tidy(self, *, finish_gpu_work: bool = False) -> None:
        if not self.is_inherited():
            if finish_gpu_work:
                self.cache.finish_gpu_work()
            self.cache.tidy()

    def add_user(self, user: LeaseUser) -> None:
        self._users[id(user)] = user

    def add_sequence(self, sequence: OpenSequence) -> None:
        self._sequences[id(sequence)] = sequence

    def remove_sequence(self, sequence: OpenSequence) -> None:
        self._sequences.pop(id(sequence), None)

    def holdings(self) -> pb.Holdings:
        """Lists what to keep on resuming. The daemon frees anything else that it has for us."""
        holdings = pb.Holdings(lease_ids=self.cache.list_for_resuming())
        for reference in self._sequences.valuerefs():
            if (sequence := reference()) is not None and not sequence.key.shared:
                holdings.sequences.add(model=sequence.model, sequence=sequence.key)
        return holdings

    def lose(self, lease_ids: Iterable[int], why: pb.Error) -> None:
        self.cache.mark_lost(lease_ids, why)
        for reference in self._users.valuerefs():
            if (user := reference()) is not None:
                user._notice_loss()
        self.cache.tidy()

    def interrupt(self) -> None:
        """The daemon has gone, and its GPU memory with it."""
        self.lose(self.cache.gpu_ids(), _NOT_ADOPTED)
        self.pending.tick()

    def resume(self, surviving: Collection[int]) -> None:
        self.lose(self.cache.ids().difference(surviving), _NOT_ADOPTED)
        self.pending.tick()

    def finish(self, why: pb.Error, *, is_lost: bool) -> None:
        self.end = why
        self.pending.close(why)
        # No host lease can be used any more, so only views may keep one mapped.
        self.lose(self.cache.ids() - (set() if is_lost else self.cache.gpu_ids()), why)
        self.cache.trim()
        self.cache.disown()

    def _wait(self, watch: Future[None], deadline: Deadline, may_wait: bool) -> None:
        try:
            if not (watch.done() or may_wait):
                message = "an earlier request may still touch this lease. Await its settle() first."
                raise failure(Reason.SLICE_BUSY, message)
            self.connection.wait(watch, deadline, SETTLING)
        finally:
            watch.cancel()
