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
from tensorlease._waiting import Deadline, Inbox, WouldBlockError, about_to_block, deadline_after

FREE_SLOT = "a free slot of the ring: all are in use, or have not been released"


class Slot:
    def __init__(self, holds: tuple[Hold, ...]) -> None:
        self.holds = holds
        self.users: list[weakref.ref[Hold]] = []
        """The holds of its last turn, which live for as long as that turn's views."""
        self.ticket: weakref.ref[Ticket] | None = None


class Ticket:
    """The right to use a slot. If it is dropped, even by an interrupt, the ring makes another."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


class Ring(Releasable):
    """Slots for a model, from `model.ring`. It is safe from many threads."""

    def __init__(self, blueprint: Blueprint, size: int, patience: Patience) -> None:
        self._blueprint = blueprint
        self._session = blueprint.session
        self._slots = [Slot(blueprint.take_memory(patience)) for _ in range(size)]
        self._free: Inbox[Ticket] = Inbox()
        self._released = False
        for slot in self._slots:
            self._issue_ticket(slot)
        self._session.add_tenant(self)

    def __len__(self) -> int:
        return len(self._slots)

    def acquire(self, timeout: float | None = None) -> ModelLease:
        """Waits for a slot that has been released and that no request uses any more.

        It is all zeros, with its full shapes. If views of its last turn are still about, they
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
        self._free.put(Ticket(Slot(())))  # Each waiter wakes, fails, and puts it back for the next.

    def _check(self) -> None:
        self._session.check("ring")
        if self._released:
            raise failure(Reason.LEASE_UNKNOWN, "this ring has been released")

    def _issue_ticket(self, slot: Slot) -> None:
        ticket = Ticket(slot)
        replace = functools.partial(_replace_ticket, weakref.ref(self), self._slots.index(slot))
        lane = self._session.lane
        slot.ticket = weakref.ref(ticket, lambda _: lane.soon(replace))
        self._give_back(ticket)

    def _hand_out(self, ticket: Ticket, deadline: Deadline) -> ModelLease:
        try:
            holds = self._begin_turn(ticket.slot, deadline)
        except WouldBlockError:
            raise  # It will be tried again with this ticket.
        except BaseException:
            self._free.put(ticket, first=True)
            raise
        return ModelLease(self._blueprint, holds, functools.partial(self._give_back, ticket))

    def _begin_turn(self, slot: Slot, deadline: Deadline) -> tuple[Hold, ...]:
        own = slot.holds  # Read before the check, since another thread may release the ring.
        self._check()
        is_viewed = any(user() is not None for user in slot.users)
        if is_viewed or not own or loss_among(own) is not None:
            own = slot.holds = self._blueprint.take_memory(Patience(deadline))
        else:
            for hold in own:
                if hold.region.gpu is not None:
                    about_to_block()
                hold.region.reclaim()
                hold.region.zero()
        holds = tuple(Hold(hold.region, parent=hold) for hold in own)
        slot.users = [weakref.ref(hold) for hold in holds]
        return holds

    def _give_back(self, ticket: Ticket) -> None:
        if not self._session.is_inherited():
            settled = self._session.pins.watch(ticket.slot.holds)
            settled.add_done_callback(lambda _: self._free.put(ticket))


def _replace_ticket(reference: weakref.ref[Ring], index: int) -> None:
    if (ring := reference()) is not None:
        ring._issue_ticket(ring._slots[index])
