"""A fixed number of model leases that take turns, so that filling one overlaps running another."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Mapping
from typing import cast

from tensorlease._deadline import Deadline, deadline_after
from tensorlease._errors import Error, Reason, failure
from tensorlease._inbox import Inbox
from tensorlease._lease import Releasable
from tensorlease._lease_cache import WaitLimit
from tensorlease._lease_plan import PlannedMemory, take_memory
from tensorlease._model_handle import ModelHandle
from tensorlease._model_lease import ModelLease
from tensorlease._options import LayoutOptions, whole_number
from tensorlease._region import Hold
from tensorlease._session import loss_among

FREE_SLOT = "a free slot of the ring: all are in use, or have not been released"


class Slot:
    def __init__(self, memory: PlannedMemory | None) -> None:
        self.memory = memory
        self.users: list[weakref.ref[Hold]] = []
        """The holds of its last use, which stay alive as long as that use's views."""
        self.ticket: weakref.ref[Ticket] | None = None


class Ticket:
    """The right to use a slot. If it is dropped, even by an interrupt, the ring makes another."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


class Ring(Releasable):
    """Leases that are used in rotation, from `model.ring`. It is thread-safe."""

    def __init__(
        self, model: ModelHandle, size: int, options: LayoutOptions, limit: WaitLimit
    ) -> None:
        size = whole_number("a ring's size", size, 1, bits=16)
        self._model = model
        self._slots = [Slot(take_memory(model, options, limit)) for _ in range(size)]
        holds = (hold for slot in self._slots if slot.memory for hold in slot.memory.holds)
        self._is_on_gpu = any(hold.region.gpu for hold in holds)
        self._options = _snapshot(options)
        self._session = model.client.session(limit.deadline)
        self._free: Inbox[Ticket] = Inbox()
        self._released = False
        for slot in self._slots:
            self._issue_ticket(slot)
        self._session.add_user(self)

    def __len__(self) -> int:
        return len(self._slots)

    def acquire(self, timeout: float | None = None) -> ModelLease:
        """Waits for a slot that has been released and that no request uses any more.

        The lease is zeroed, and has its largest shapes. The slot gets new memory if views of its
        last use are still alive, if its memory was lost, or if the model has changed.
        """
        deadline = deadline_after(timeout)
        self._check()
        ticket = self._session.connection.take(self._free, deadline, FREE_SLOT)
        return self._hand_out(ticket, deadline)

    def release(self) -> None:
        """Releases the ring. Slots that are in use stay valid until they are released."""
        self._released = True
        if not self._session.is_inherited():
            for slot in self._slots:
                slot.memory = None
            self._wake_waiters()
            self._session.tidy(finish_gpu_work=self._may_wait and self._is_on_gpu)

    def _notice_loss(self) -> None:
        for slot in self._slots:
            if (memory := slot.memory) and loss_among(memory.holds) is not None:
                slot.memory = None
        self._follow_session()
        if self._session.end is not None:
            self._wake_waiters()

    def _follow_session(self) -> None:
        if self._session.is_superseded():
            with contextlib.suppress(Error):  # The client has just been closed.
                self._session = self._model.client.session()
                self._session.add_user(self)

    def _wake_waiters(self) -> None:
        """Each waiter wakes, fails, and puts this ticket back for the next."""
        self._free.put(Ticket(Slot(None)))

    def _check(self) -> None:
        self._follow_session()
        self._session.check("ring")
        if self._released:
            raise failure(Reason.LEASE_UNKNOWN, "this ring has been released")

    def _issue_ticket(self, slot: Slot) -> None:
        ticket = Ticket(slot)
        replace = functools.partial(_replace_ticket, weakref.ref(self), self._slots.index(slot))
        connection = self._session.connection
        slot.ticket = weakref.ref(ticket, lambda _: connection.soon(replace))
        self._give_back(ticket)

    def _hand_out(self, ticket: Ticket, deadline: Deadline) -> ModelLease:
        try:
            memory = self._begin_turn(ticket.slot, deadline)
        except BaseException:
            self._free.put(ticket, first=True)
            raise
        return ModelLease(self._model, memory, functools.partial(self._give_back, ticket))

    def _begin_turn(self, slot: Slot, deadline: Deadline) -> PlannedMemory:
        own = self._reusable_memory(slot)  # Before the check: another thread may release the ring.
        self._check()
        if own is None:
            slot.memory = None
            own = slot.memory = take_memory(self._model, self._options, WaitLimit(deadline))
        else:
            for hold in own.holds:
                hold.region.reclaim()
                hold.region.zero()
        holds = tuple(Hold(hold.region, parent=hold) for hold in own.holds)
        slot.users = [weakref.ref(hold) for hold in holds]
        return PlannedMemory(own.session, own.plan, holds)

    def _reusable_memory(self, slot: Slot) -> PlannedMemory | None:
        memory = slot.memory
        if memory is None or memory.plan.info.revision != self._model.memo.revision:
            return None
        if not self._model.client.is_in_session():  # The next daemon may not know this memory.
            return None
        is_viewed = any(user() is not None for user in slot.users)
        in_doubt = any(hold.region.may_be_lost for hold in memory.holds)
        return None if is_viewed or in_doubt or loss_among(memory.holds) is not None else memory

    def _is_ready_at_once(self, slot: Slot) -> bool:
        """Whether the slot can be reused without a call to the daemon or to CUDA."""
        memory = self._reusable_memory(slot)
        return memory is not None and not any(hold.region.gpu for hold in memory.holds)

    def _give_back(self, ticket: Ticket) -> None:
        if self._session.is_inherited():
            return
        if (memory := ticket.slot.memory) is None:
            self._free.put(ticket)
        else:
            settled = memory.session.pending.watch(memory.holds)
            settled.add_done_callback(lambda _: self._free.put(ticket))


def _snapshot(options: LayoutOptions) -> LayoutOptions:
    """Copies the options, since the caller may change its dicts later."""
    copies = {name: dict(value) for name, value in options.items() if isinstance(value, Mapping)}
    return cast(LayoutOptions, {**options, **copies})


def _replace_ticket(reference: weakref.ref[Ring], index: int) -> None:
    if (ring := reference()) is not None:
        ring._issue_ticket(ring._slots[index])
