"""The contenders that are not Python. programs/README.md says how each is driven."""

import contextlib
import subprocess
from collections.abc import Iterator

from bench.by_hand import remove_regions_of
from bench.rig import Rig
from support import BUILD, DEADLINE, Daemon

CPP_LIBRARY = "C++ library"
CPP_STUBS = "C++ generated stubs"
CPP_DIRECT = "C++ direct, kept region, gRPC"
BARE_RELAY = "C++ bare relay"
BARE_HTTP = "C++ direct, kept region, bare HTTP"
GO_LIBRARY = "Go library"
GO_DIRECT = "Go direct, kept region, gRPC"

# By language: each contender's name in the results, and the program's word for it.
CONTENDERS = {
    "cpp": {
        CPP_LIBRARY: "lease",
        CPP_STUBS: "stubs",
        CPP_DIRECT: "direct",
        BARE_RELAY: "relay",
        BARE_HTTP: "http",
    },
    "go": {GO_LIBRARY: "lease", GO_DIRECT: "direct"},
    "rust": {"Rust library": "lease"},
    "java": {"Java library": "lease"},
    "typescript": {"TypeScript library": "lease"},
}
# In turns, the time for a just-in-time compiler to do its work.
JIT_TURNS = {"java": 150, "typescript": 50}


class Program:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def take_turn(self, size: int, seconds: float) -> list[float]:
        assert self._process.stdin and self._process.stdout
        print(size, round(seconds * 1e6), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._process.args!r} exited with status {self._process.wait()}")
        return [int(nanoseconds) / 1000 for nanoseconds in line.split()]


@contextlib.contextmanager
def start_program(command: list[str], daemon: Daemon, rig: Rig) -> Iterator[Program]:
    addresses = daemon.socket, rig.triton.grpc_address, rig.triton.http_address
    with subprocess.Popen(
        [*command, *addresses],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C reaches it as the end of its input, so it cleans up.
    ) as process:
        try:
            yield Program(process)
        finally:
            try:
                process.communicate(timeout=DEADLINE)
            finally:
                process.kill()
                remove_regions_of(process.pid)


@contextlib.contextmanager
def start_programs(rig: Rig, languages: list[str], turn: float) -> Iterator[dict[str, Program]]:
    with contextlib.ExitStack() as stack:
        programs = {}
        for language in languages:
            for name, word in CONTENDERS[language].items():
                started = start_program([str(BUILD / "bench" / language), word], rig.daemon, rig)
                programs[name] = stack.enter_context(started)
                programs[name].take_turn(64, JIT_TURNS.get(language, 1) * turn)
        yield programs
