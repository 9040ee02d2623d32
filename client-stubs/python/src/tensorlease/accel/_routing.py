"""Decides whether a call goes through the daemon, or to Triton by tritonclient's own code.

An inline request can take either way at any time. Regions and sequences that the program makes by
hand cannot: the daemon knows them by names of its own. So they stay with the daemon until it cannot
serve them. The regions are then registered with Triton itself, and all go directly from there on.

The functions are coroutines, so that one copy serves every client. Those of a blocking client never
suspend, and `run_now` runs them.
"""

from __future__ import annotations

import abc
import contextlib
import os
import time
from collections.abc import Collection, Coroutine, Mapping
from typing import Any, NamedTuple, TypeVar

from tensorlease._deadline import NEVER, Deadline, deadline_after
from tensorlease._errors import Error
from tensorlease._lease_cache import WaitLimit
from tensorlease._region import HOST
from tensorlease._session import Session
from tensorlease.accel import _daemon, _report
from tensorlease.v1 import relay_pb2 as relay
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

T = TypeVar("T")

STRANDED = "which the daemon had, and Triton would not take under that name"

_LONGEST_DOUBT_SECONDS = 60.0


class Server:
    """What is known of one URL. All of the process's clients of that URL share it."""

    def __init__(self, url: str, *, has_tls: bool = False, obstacle: str = "") -> None:
        self.url = url
        self.has_tls = has_tls
        self.obstacle = obstacle
        """Why it can never be taken over, if that is so."""
        self.proved_in: Session | None = None
        self.proved_prefix = ""
        """That of the daemon's regions which it listed."""
        self.doubt = ""
        """Why the last proof failed. It stands until `next_proof`."""
        self.next_proof = 0.0
        self.pause = 1.0
        self.has_own_state = False
        """Whether regions or sequences may have gone to it before it was proved."""
        self.refused_headers: set[tuple[str, bool]] = set()
        """The models, with parameters or without, to which the daemon cannot pass HTTP headers."""
        self._has_small_replies: dict[str, bool] = {}

    def note_reply(self, model: str, byte_size: int | None) -> None:
        """One large reply counts for good."""
        is_small = byte_size is not None and byte_size < _daemon.LEAST_LEASED_BYTES
        self._has_small_replies[model] = is_small and self._has_small_replies.get(model, True)

    def gains_nothing(self, model: str, byte_size: int) -> bool:
        """Whether an inline request is fastest by the original code. If so, it counts as sent."""
        is_small = byte_size < _daemon.LEAST_LEASED_BYTES
        if is_small and self._has_small_replies.get(model):
            _report.count_small()
            return True
        return False


class Route(abc.ABC):
    """One call's ways to Triton and to the daemon, as its kind of client takes them."""

    server: Server
    headers: Mapping[str, str]
    deadline: Deadline = NEVER
    model = ""
    """Set once it runs an inference."""
    is_http = False

    @abc.abstractmethod
    async def list_regions(self) -> Mapping[str, tuple[str, int]]:
        """Asks the server itself for the key and offset of each of its host regions."""

    @abc.abstractmethod
    async def register(self, call: relay.RegionCall) -> None:
        """Registers a region with the server itself, or raises."""

    async def ask(self, session: Session, request: bytes) -> Frame:
        """Has the daemon relay a request."""
        try:
            return session.connection.exchange("Relay", request, self.deadline, self.model)
        except Error as error:
            return not_sent(error)


class HandMade(NamedTuple):
    """What a call uses of the things that the program has made by hand."""

    regions: Collection[str] = ()
    is_stateful: bool = False
    """It is a step of a sequence, or a call about regions."""

    def __bool__(self) -> bool:
        return self.is_stateful or bool(self.regions)


ANYTHING = HandMade(is_stateful=True)


class _State:
    def __init__(self) -> None:
        self.servers: dict[tuple[str, bool, str], Server] = {}
        self.in_use: Session | None = None
        self.regions: dict[str, relay.RegionCall] = {}
        """The calls that registered the daemon's regions, by name. Each goes once Triton has it."""
        self.regions_session: Session | None = None
        self.why_left = ""
        """Why regions and sequences go directly, once they do."""


_state = _State()


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a blocking client's call was suspended")


def not_sent(error: Error) -> Frame:
    """The last frame of a call that the library would not send."""
    return Frame(error=pb.Error(reason=pb.REASON_DAEMON_UNAVAILABLE, message=str(error)))


def server_at(url: str, *, has_tls: bool, obstacle: str = "") -> Server:
    new = Server(url, has_tls=has_tls, obstacle=obstacle)
    return _state.servers.setdefault((url, has_tls, obstacle), new)


def session_in_use() -> Session | None:
    """The session in which a URL was last proved, if it can serve now."""
    session = _state.in_use
    return None if session is None or _daemon.is_away(session) else session


async def choose(route: Route, uses: HandMade) -> Session | None:
    """The session in which to relay a call. If there is none, the call can now go directly."""
    server = route.server
    session = server.obstacle or _daemon.find_session()
    if isinstance(session, str):
        why = session
    elif _daemon.is_away(session) and not (uses and server.proved_in is session):
        why = "the daemon has gone away"
    elif server.proved_in is session or not (why := await _prove(route, session)):
        if not uses:
            return session
        return await _choose_for_hand_made(route, session, uses)
    _report.say_once(f"{server.url} runs untouched: {why}")
    await go_directly(route, uses, why)
    return None


async def go_directly(route: Route, uses: HandMade, why: str) -> None:
    """Readies the way for a call that does not go through the daemon."""
    _report.count_miss("a call went directly", why)
    server = route.server
    if not uses:
        return
    may_have_our_regions = server.proved_in is None and bool(_state.regions)
    if may_have_our_regions and not isinstance(session := _daemon.find_session(), str):
        await _prove(route, session)
    if server.proved_in is None:
        server.has_own_state = True
    else:
        await _leave_daemon(route, why)


def note_registered(name: str, call: relay.RegionCall) -> None:
    _state.regions[name] = call


def note_unregistered(name: str, call: relay.RegionCall) -> None:
    kind = call.method.replace("Unregister", "Register")
    for known, registration in _state.regions.copy().items():
        if name in ("", known) and registration.method == kind:
            _state.regions.pop(known, None)


def has_registered(names: Collection[str]) -> bool:
    return all(name in _state.regions for name in names)


def stranded_regions() -> Collection[str]:
    """The regions that failed to move to Triton. There, their names may be another process's."""
    return _state.regions if _state.why_left else ()


async def _choose_for_hand_made(route: Route, session: Session, uses: HandMade) -> Session | None:
    if why := _state.why_left:
        await go_directly(route, uses, why)
        return None
    if unknown := set(uses.regions).difference(_state.regions):
        why = "it names regions that this process has not registered"
        if unknown.issuperset(uses.regions):
            await go_directly(route, HandMade(is_stateful=uses.is_stateful), why)
            return None
        if unknown.issubset(await _regions_in_triton(route)):
            await go_directly(route, uses, why)
            return None
    if _state.regions_session is not session:
        # This is a forked child, or the daemon is a new one. A region that fails stays unknown.
        for call in list(_state.regions.values()):
            request = relay.RelayRequest(session=session.token, region=call)
            await route.ask(session, request.SerializeToString())
        _state.regions_session = session
    return session


async def _leave_daemon(route: Route, why: str) -> None:
    if not _state.why_left:
        _state.why_left = f"regions and sequences go directly since an earlier call did: {why}"
        if _state.regions_session is not None:
            _report.say_once(f"regions and sequences go directly from now on: {why}")
    # Each thread does it all, so that none goes ahead before the regions are there.
    for name, call in _state.regions.copy().items():
        if await _move(route, call):
            _state.regions.pop(name, None)


async def _move(route: Route, call: relay.RegionCall) -> bool:
    """Whether Triton now has the region. Another thread, or a forked child, may have been first."""
    with contextlib.suppress(Exception):
        await route.register(call)
        return True
    if not call.method.startswith("System"):
        return False
    region = relay.SystemSharedMemoryRegisterRequest.FromString(call.request)
    return (await _regions_in_triton(route)).get(region.name) == (region.key, region.offset)


async def _regions_in_triton(route: Route) -> Mapping[str, tuple[str, int]]:
    try:
        return await route.list_regions()
    except Exception:
        return {}


async def _prove(route: Route, session: Session) -> str:
    """Says why the server cannot be taken for the daemon's own Triton, or else nothing."""
    server = route.server
    if time.monotonic() < server.next_proof:
        return server.doubt
    if doubt := await _find_doubt(route, session):
        server.doubt, server.next_proof = doubt, time.monotonic() + server.pause
        server.pause = min(2 * server.pause, _LONGEST_DOUBT_SECONDS)
        return doubt
    server.proved_in = _state.in_use = session
    if server.has_own_state:
        await _leave_daemon(route, "the program had made some before the daemon could serve")
    return ""


async def _find_doubt(route: Route, session: Session) -> str:
    deadline = min(route.deadline, deadline_after(_daemon.ANSWER_SECONDS))
    try:
        # The names of a daemon's files, and of its regions in Triton, start with a random text.
        lease = session.cache.take(HOST, 1, WaitLimit(deadline), for_caller=True)
        prefix = os.path.basename(lease.region.path).rpartition(".")[0] + "."
        if route.server.has_tls:
            request = pb.GetStatusRequest(brief=True)
            if not session.call("GetStatus", request, pb.GetStatusResponse, deadline).upstream.tls:
                return "it has TLS, and the daemon reaches its Triton without"
    except Error as error:
        return str(error)
    if prefix == route.server.proved_prefix:  # A forked child need not use its parent's connection.
        return ""
    try:
        names = await route.list_regions()
    except Exception:
        return "it did not list its regions, so it cannot be proved to be the daemon's Triton"
    if not any(name.startswith(prefix) for name in names):
        return "it is not the Triton that the daemon shares memory with, if it reaches any"
    route.server.proved_prefix = prefix
    return ""


def _forget_session() -> None:
    _state.in_use = None


os.register_at_fork(after_in_child=_forget_session)
