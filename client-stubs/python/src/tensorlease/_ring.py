"""A fixed number of model leases that take turns, so that filling one overlaps running another."""

from __future__ import annotations

import functools
import weakref

from tensorlease._errors import Reason, failure
from tensorlease._lease import Releasable
from tensorlease._model_lease import Blueprint, ModelLease
from tensorlease._pool import Patience
from tensorlease._region import Hold
from tensorlease._session import loss_among
from tensorlease._waiting import Deadline, Inbox, WouldBlockError, deadline_after

FREE_SLOT = "a free slot of the ring: all are in use, or have not been released"


class Slot:
    def __init__(self, holds: tuple[Hold, ...]) -> None:
        self.holds = holds
        self.users: list[weakref.ref[Hold]] = []
        """The holds of its last turn, which live for as long as that turn's views."""


class Ring(Releasable):
    """Slots for a model, from `model.ring`. It is safe from many threads."""

    def __init__(self, blueprint: Blueprint, size: int, patience: Patience) -> None:
        self._blueprint = blueprint
        self._session = blueprint.session
        self._slots = [Slot(blueprint.take_memory(patience)) for _ in range(size)]
        self._free: Inbox[Slot] = Inbox()
        self._released = False
        for slot in self._slots:
            self._free.put(slot)
        self._session.add_tenant(self)

    def __len__(self) -> int:
        return len(self._slots)

    def acquire(self, timeout: float | None = None) -> ModelLease:
        """Waits for a slot that has been released and that no request uses any more.

        Its inputs have their full shapes again. If views of its last turn are still about, they
        keep that memory, and the slot gets other memory.
        """
        deadline = deadline_after(timeout)
        self._check()
        return self._hand_out(self._session.lane.take(self._free, deadline, FREE_SLOT), deadline)

    def release(self) -> None:
        """Gives the memory up. Slots that are out stay good until they are released."""
        self._released = True
        if not self._session.is_inherited():
            for slot in self._slots:
                slot.holds = ()
            self._wake_waiters()
            self._session.tidy()

    def _notice_loss(self) -> None:
        for slot in self._slots:
            if loss_among(slot.holds) is not None:
                slot.holds = ()
        if self._session.end is not None:
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._free.put(Slot(()))  # Each waiter wakes, fails, and puts it back for the next.

    def _check(self) -> None:
        self._session.check("ring")
        if self._released:
            raise failure(Reason.LEASE_UNKNOWN, "this ring has been released")

    def _hand_out(self, slot: Slot, deadline: Deadline) -> ModelLease:
        try:
            return self._begin_turn(slot, deadline)
        except WouldBlockError:
            raise  # It will be tried again with this slot.
        except BaseException:
            self._free.put(slot, first=True)
            raise

    def _begin_turn(self, slot: Slot, deadline: Deadline) -> ModelLease:
        own = slot.holds  # Read before the check, since another thread may release the ring.
        self._check()
        is_viewed = any(user() is not None for user in slot.users)
        if is_viewed or not own or loss_among(own) is not None:
            own = slot.holds = self._blueprint.take_memory(Patience(deadline))
        holds = tuple(Hold(hold.region, parent=hold) for hold in own)
        for hold in holds:
            hold.region.finish_foreign_work()
        slot.users = [weakref.ref(hold) for hold in holds]

        def on_release() -> None:
            if when_dropped.detach():
                self._give_back(slot)

        lease = ModelLease(self._blueprint, holds, on_release)
        give_back = functools.partial(self._give_back, slot)
        when_dropped = weakref.finalize(lease, self._session.lane.soon, give_back)
        when_dropped.atexit = False
        return lease

    def _give_back(self, slot: Slot) -> None:
        if not self._session.is_inherited():
            settled = self._session.pins.watch(slot.holds)
            settled.add_done_callback(lambda _: self._free.put(slot))
