"""This process's session with the daemon, and the leases that tensors travel in.

No function here raises for want of a daemon or of memory: the caller goes on without.
"""

from __future__ import annotations

import os
import threading
import time
import weakref

from tensorlease._client import Client, connect
from tensorlease._deadline import deadline_after
from tensorlease._errors import Error
from tensorlease._lease_cache import WaitLimit
from tensorlease._region import HOST, Hold
from tensorlease._session import Session
from tensorlease.accel import _report

LEAST_LEASED_BYTES = 16 << 10
"""A smaller tensor travels faster in the request or the reply."""

ANSWER_SECONDS = 30.0
"""The longest wait for an answer that the accelerator wants for itself."""

_SUCCESSOR_SECONDS = 2.0
"""How long a call waits for the next daemon, once this one has gone."""
_PAUSE_SECONDS = 1.0
"""Before asking again for a daemon that is absent, or for memory that was refused."""
_MOST_LEASES, _MOST_BYTES = 256, 1 << 30
"""The program did not ask for shared memory, so it must not take all. Half may be kept by it."""


class _State:
    def __init__(self) -> None:
        self.client: Client | None = None
        self.connecting = threading.RLock()
        self.absence = ""
        self.next_connect = 0.0
        self.shortage = ""
        self.next_lease = 0.0
        self.held: dict[weakref.ref[Hold], int] = {}


_state = _State()


def find_session() -> Session | str:
    """The latest session, or why there is none. Its daemon may be away."""
    if _state.client is None:
        _connect()
    try:
        return _state.client._state.session() if _state.client else _state.absence
    except Error as error:
        return str(error)


def is_away(session: Session) -> bool:
    return session.connection.away_since is not None or session.end is not None


def take_lease(session: Session, byte_size: int) -> Hold | None:
    """The lease returns to the pool when the last reference to its hold goes."""
    state, why = _state, "the program holds its share of shared memory"
    if len(state.held) < _MOST_LEASES and sum(state.held.values()) + byte_size <= _MOST_BYTES:
        hold = session.cache.take_idle(HOST, byte_size, for_caller=False)
        if hold := hold or _ask_for_lease(session, byte_size):
            state.held[weakref.ref(hold, state.held.pop)] = byte_size
            return hold
        why = state.shortage
    _report.count_miss("a lease was not to be had", why)
    return None


def may_keep(byte_size: int) -> bool:
    """Whether the program may keep this much more in leases, for as long as it likes."""
    held = _state.held
    return len(held) < _MOST_LEASES // 2 and sum(held.values()) + byte_size <= _MOST_BYTES // 2


def _ask_for_lease(session: Session, byte_size: int) -> Hold | None:
    if time.monotonic() < _state.next_lease or is_away(session):
        return None
    try:
        limit = WaitLimit(deadline_after(ANSWER_SECONDS))
        return session.cache.take(HOST, byte_size, limit, for_caller=False)
    except Error as error:
        _state.shortage, _state.next_lease = str(error), time.monotonic() + _PAUSE_SECONDS
        return None


def _connect() -> None:
    with _state.connecting:
        if _state.client is None and time.monotonic() >= _state.next_connect:
            started = time.monotonic()
            try:
                _state.client = connect(reconnect_wait=_SUCCESSOR_SECONDS)
            except (Error, OSError, RuntimeError) as error:  # The last is for want of a thread.
                # A daemon that is frozen takes long to give up on, so it is seldom asked.
                pause = _PAUSE_SECONDS + 10 * (time.monotonic() - started)
                _state.absence, _state.next_connect = str(error), time.monotonic() + pause


def _start_anew() -> None:
    global _state
    _state = _State()


os.register_at_fork(after_in_child=_start_anew)
