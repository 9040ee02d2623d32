"""Connecting to the daemon, and the calls that do not run a model."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorlease._client_state import ClientState
from tensorlease._deadline import NEVER, Deadline, deadline_after, seconds
from tensorlease._default_socket import default_socket
from tensorlease._errors import Error, from_wire, invalid
from tensorlease._lease import Lease
from tensorlease._lease_cache import CacheLimits, WaitLimit
from tensorlease._model import Model
from tensorlease._model_handle import ModelHandle
from tensorlease._model_info import ModelName
from tensorlease._options import Memory, placement_of, wait_limit_of, whole_number
from tensorlease._region import HOST, Placement
from tensorlease._session import M
from tensorlease._session_keeper import Settings
from tensorlease.v1 import tensorlease_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Self

_MOST_IDLE_BYTES = 512 << 20
_MOST_IDLE_TIME_SECONDS = 10.0
_RECONNECT_WAIT_SECONDS = 10.0

TraceValue = str | int | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class ModelEntry:
    """A model in Triton's repository, loaded or not."""

    name: str
    version: str
    ready: bool
    state: str
    reason: str


@dataclasses.dataclass(frozen=True)
class LeaseStatus:
    """One of a client's leases, as the daemon sees it."""

    id: int
    byte_size: int
    memory: str
    """The word "host", or a GPU's UUID."""
    state: str
    """One of allocating, leased, lost and draining."""
    pooled: bool
    """Whether it is idle in the client's cache."""


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    wait: float | None = None,
    reconnect_wait: float = _RECONNECT_WAIT_SECONDS,
    pool_bytes: int = _MOST_IDLE_BYTES,
    pool_idle: float = _MOST_IDLE_TIME_SECONDS,
) -> Client:
    """Opens a session with the daemon.

    Args:
        socket: The daemon's socket. Default: $TENSORLEASE_SOCKET, then the daemon's own default.
        name: Shown by `tensorlease status`. Default: the program's.
        wait: Seconds to wait for the daemon and for Triton. By default Triton need not be up.
        reconnect_wait: Seconds that a call waits for the next daemon, if this one goes.
        pool_bytes: The most memory to keep in idle leases, for reuse.
        pool_idle: Seconds after which an idle lease is given back.
    """
    path = os.fspath(socket or os.environ.get("TENSORLEASE_SOCKET") or default_socket())
    # Absolute, since more connections are made later, perhaps from another directory.
    path = os.path.abspath(path.removeprefix("unix://").removeprefix("unix:"))
    if name is None:
        name = os.path.basename(sys.argv[0]) if sys.argv else ""
    name = str(name).encode(errors="replace").decode()
    limits = CacheLimits(whole_number("pool_bytes", pool_bytes, 0), seconds(pool_idle, "pool_idle"))
    settings = Settings(path, name, limits, seconds(reconnect_wait, "reconnect_wait"))
    deadline = deadline_after(wait or None, "wait")
    client = Client(ClientState(settings, deadline))
    if wait:
        try:
            client._require_ready(ModelName("", ""), deadline)
        except BaseException:
            client.close()
            raise
    return client


class Client:
    """A session with the daemon, from `connect`. It is thread-safe.

    It reconnects by itself when the daemon restarts. If an administrator revokes the session, it
    does not, and every call raises REVOKED. It stays usable after a KeyboardInterrupt.

    In a forked child, the client and its models open a new session when first used. Inherited
    leases, rings, sequences and streams raise, and inherited futures never complete. The client has
    a thread, so Python 3.12 and later warn about the fork.
    """

    def __init__(self, state: ClientState) -> None:
        self._state = state

    @property
    def session_id(self) -> int:
        """This session's number in `tensorlease status`."""
        return self._state.session().id

    def model(
        self, name: str, version: int | str | None = None, *, wait: float | None = None
    ) -> Model:
        """Finds a loaded model, waiting up to `wait` seconds for it."""
        model = ModelHandle(self._state, _model_name(name, version))
        if wait:
            self._require_ready(model.name, deadline_after(wait, "wait"))
        model.describe(NEVER)
        return Model(model)

    def ready(
        self, model: str = "", version: int | str | None = None, *, wait: float | None = None
    ) -> bool:
        """Whether Triton, or one of its models, is ready, or becomes so within `wait` seconds.

        If the daemon is frozen, this raises TIMEOUT 3 seconds after `wait`, as `connect` does.
        """
        return self._ask_ready(_model_name(model, version), deadline_after(wait or None)).ready

    def lease(
        self,
        byte_size: int,
        *,
        memory: Memory = "host",
        device: int | str | None = None,
        wait: float | None = None,
        timeout: float | None = None,
    ) -> Lease:
        """Leases zeroed memory for the caller to lay out.

        If memory is short, it waits up to `wait` seconds, and then raises OUT_OF_MEMORY.
        """
        byte_size = whole_number("byte_size", byte_size, 1)
        return self._lease(byte_size, placement_of(memory, device), wait_limit_of(timeout, wait))

    def leases(self) -> list[LeaseStatus]:
        """Lists this client's leases, including cached ones."""
        self._state.session().tidy()
        status, session = self.status(), self._state.session()
        return [
            LeaseStatus(
                lease.id,
                lease.byte_size,
                lease.memory,
                lease.state,
                session.cache.is_idle(lease.id),
            )
            for lease in status.leases
            if lease.session_id == session.id
        ]

    def trim(self) -> None:
        """Releases the leases that are cached for reuse."""
        cache = self._state.session().cache
        cache.finish_gpu_work()
        cache.trim()

    def status(self) -> pb.GetStatusResponse:
        """The daemon's status, as `tensorlease status --json` shows it."""
        session = self._state.session()
        in_order = not session.connection.is_own_thread()  # So that it comes after our releases.
        request = pb.GetStatusRequest()
        return session.call("GetStatus", request, pb.GetStatusResponse, NEVER, in_order=in_order)

    def models(self, *, timeout: float | None = None) -> list[ModelEntry]:
        """The models of Triton's repository, loaded or not."""
        response = self._call("ListModels", pb.ListModelsRequest(), pb.ListModelsResponse, timeout)
        return [
            ModelEntry(entry.name, entry.version, entry.ready, entry.state, entry.reason)
            for entry in response.models
        ]

    def statistics(
        self, model: str = "", version: int | str | None = None, *, timeout: float | None = None
    ) -> list[dict[str, Any]]:
        """Triton's statistics, for each version of one model or of all."""
        named = _model_name(model, version)
        request = pb.GetModelStatisticsRequest(model=named.name, version=named.version)
        response = self._call("GetModelStatistics", request, pb.GetModelStatisticsResponse, timeout)
        return list(json.loads(response.statistics_json).get("model_stats", []))

    def load_model(
        self,
        name: str,
        config: Mapping[str, Any] | str | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Loads or reloads a model, with `config` in place of its own. For administrators."""
        config_json = json.dumps(dict(config)) if isinstance(config, Mapping) else config
        request = pb.LoadModelRequest(model=name, config_json=config_json)
        self._call("LoadModel", request, pb.LoadModelResponse, timeout)
        self._state.forget_descriptions()

    def unload_model(
        self, name: str, *, dependents: bool = False, timeout: float | None = None
    ) -> None:
        """Unloads a model, and with `dependents` those loaded only for it. For administrators."""
        request = pb.UnloadModelRequest(model=name, unload_dependents=dependents)
        self._call("UnloadModel", request, pb.UnloadModelResponse, timeout)
        self._state.forget_descriptions()

    def trace_settings(
        self, model: str = "", *, timeout: float | None = None
    ) -> dict[str, list[str]]:
        """Triton's trace settings, or one model's."""
        request = pb.GetTraceSettingsRequest(model=model)
        response = self._call("GetTraceSettings", request, pb.GetTraceSettingsResponse, timeout)
        return _trace_settings(response.settings)

    def update_trace_settings(
        self, settings: Mapping[str, TraceValue], model: str = "", *, timeout: float | None = None
    ) -> dict[str, list[str]]:
        """Changes trace settings, and returns them all. None clears one. For administrators."""
        request = pb.UpdateTraceSettingsRequest(
            model=model,
            settings={name: _trace_setting(value) for name, value in settings.items()},
        )
        response = self._call(
            "UpdateTraceSettings", request, pb.UpdateTraceSettingsResponse, timeout
        )
        return _trace_settings(response.settings)

    def close(self) -> None:
        """Ends the session, and fails the calls in flight. Arrays and views stay valid."""
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorlease client {self._state.settings.name!r} of {self._state.settings.path}>"

    def _lease(self, byte_size: int, placement: Placement, limit: WaitLimit) -> Lease:
        while True:
            session = self._state.session(limit.deadline)
            try:
                hold = session.cache.take(placement, byte_size, limit, for_caller=True)
                return Lease(self._state, session, hold, byte_size)
            except Error:
                if not session.is_superseded():
                    raise

    def _lease_if_idle(self, byte_size: int, placement: Placement) -> Lease | None:
        """As `_lease`, if that needs neither the daemon nor a GPU."""
        if placement != HOST or not self._state.is_in_session():
            return None
        session = self._state.session()
        hold = session.cache.take_idle(HOST, byte_size, for_caller=True)
        return None if hold is None else Lease(self._state, session, hold, byte_size)

    def _call(self, method: str, request: Any, response: type[M], timeout: float | None) -> M:
        deadline = deadline_after(timeout)
        session = self._state.session(deadline)
        request.timeout_us = deadline.micros_left()
        return session.call(method, request, response, deadline)

    def _ask_ready(self, model: ModelName, deadline: Deadline) -> pb.ReadyResponse:
        request = pb.ReadyRequest(
            model=model.name, version=model.version, wait_us=deadline.micros_left()
        )
        limit = deadline.with_time_to_answer()
        return self._state.session(limit).call("Ready", request, pb.ReadyResponse, limit)

    def _require_ready(self, model: ModelName, deadline: Deadline) -> None:
        if not (response := self._ask_ready(model, deadline)).ready:
            raise from_wire(response.obstacle)


def _model_name(name: object, version: int | str | None) -> ModelName:
    if not isinstance(name, str):
        raise invalid(f"a model's name must be text, not {name!r}")
    return ModelName(name, "" if version is None else str(version))


def _trace_setting(value: TraceValue) -> pb.TraceSetting:
    if isinstance(value, str | int):
        return pb.TraceSetting(values=[str(value)])
    return pb.TraceSetting(values=value or [])


def _trace_settings(settings: Mapping[str, pb.TraceSetting]) -> dict[str, list[str]]:
    return {name: list(setting.values) for name, setting in settings.items()}
