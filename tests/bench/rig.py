"""The servers that the benchmark's parts share, and how long and how large a run is."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.by_hand import Port
from support import BUILD, Daemon, Triton
from support.triton import LARGE_POOL

# The tests' Triton matches every header against these, which would slow the baselines most.
NO_FORWARDING = ["--grpc-header-forward-pattern=", "--http-header-forward-pattern="]
MOST_STRAYS = 200


@dataclass(frozen=True)
class Settings:
    rounds: int
    turn: float
    """Seconds."""
    languages: list[str]
    clients: int
    sessions: int
    neighbour_mib: int
    kills: int
    restarts: int
    burst: float
    against: Path | None


class Rig:
    """Each daemon starts when it is first needed."""

    def __init__(self, triton: Triton, stack: contextlib.ExitStack) -> None:
        self.triton = triton
        self.ports = Port("HTTP", triton.http_address), Port("gRPC", triton.grpc_address)
        self._stack = stack

    @functools.cached_property
    def daemon(self) -> Daemon:
        """It has the default settings, and is told the HTTP port that it finds if that is 8000."""
        return self.start_daemon()

    @functools.cached_property
    def daemon_without_http(self) -> Daemon:
        return self.start_daemon(http=False)

    @functools.cached_property
    def daemon_without_polling(self) -> Daemon:
        return self.start_daemon(config={"busy_poll": "0s"})

    def start_daemon(self, *, http: bool = True, config: Mapping[str, Any] | None = None) -> Daemon:
        return self._stack.enter_context(checked_daemon(self.triton, http, config))

    def load_native(self, model: str) -> None:
        # Overwriting the library of a model that an earlier part loaded would crash Triton.
        if not self.triton.is_loaded(model):
            self.triton.add_model(model, BUILD / "tests/bench" / model)


def progress(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def start_triton() -> Iterator[Triton]:
    with Triton(args=[*NO_FORWARDING, LARGE_POOL], env={"BENCH_VARY_REPLIES": "1"}) as triton:
        triton.add_model("probe", BUILD / "tests/bench/probe")
        try:
            yield triton
        except Exception as error:
            if not triton.running:
                error.add_note(f"Triton has exited. Its log ends:\n{triton.log()[-3000:]}")
            raise


@contextlib.contextmanager
def open_rig(triton: Triton) -> Iterator[Rig]:
    """Each part has daemons of its own, so that none sees what another left."""
    with contextlib.ExitStack() as stack:
        yield Rig(triton, stack)


@contextlib.contextmanager
def checked_daemon(
    triton: Triton, http: bool, config: Mapping[str, Any] | None
) -> Iterator[Daemon]:
    with Daemon(triton, http=http, config=config) as daemon:
        yield daemon
        counters = daemon.status()["counters"]
        used, other = counters["http_requests"], counters["grpc_requests"]
        if not http:
            used, other = other, used
        # Sequences, and requests just after a restart of Triton, never go over HTTP.
        if other > (max(used / 100, MOST_STRAYS) if used else 0):
            raise RuntimeError(f"a daemon with {http=} took the other route: {counters}")
