"""A real Triton: the one in $TENSORLEASE_TRITON, or that of NVIDIA's nvidia-pytriton wheel."""

import contextlib
import functools
import http.client
import json
import os
import re
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from support.gate import Gate
from support.paths import SHM, TRITON_ENVIRONMENT
from support.process import Server, reserve_port
from support.repository import ECHO_BACKEND, Repository
from support.waiting import DEADLINE, wait_until

WHEEL_VERSION = "2.51.0"
# After it has sent a response on a stream, Triton writes to the request's state, which it may have
# freed if many were open. With a pool this large it frees none.
LARGE_POOL = "--grpc-infer-allocation-pool-size=65536"


class TritonError(Exception):
    """Triton refused a call."""


class Triton(Server):
    """Serves a private copy of tests/models on loopback ports that stay its own across restarts.

    `models` are loaded at each start, others by `load`. `env` and `args` go to the server.
    `ports`, for gRPC and HTTP, are for a test that has a network namespace of its own.
    """

    def __init__(
        self,
        models: Sequence[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        args: Sequence[str] = (),
        ports: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__("triton")
        self.models = list(models)
        self.env = dict(env or {})
        self.args = list(args)
        self.repository = Repository(self.directory / "models")
        self._ports = [reserve_port(number) for number in ports]
        self.grpc_address, self.http_address = (
            f"127.0.0.1:{port.getsockname()[1]}" for port in self._ports
        )
        self._control = self.directory / "control"
        self._control.mkdir()
        self._gates: list[Gate] = []
        self._last_reset = 0.0
        self._shm_prefix = f"{self.directory.name}-"

    def start(self) -> Self:
        """Returns once both ports answer and `models` are loaded."""
        return self._start(client_shm_flags())

    def _start(self, flags: Sequence[str]) -> Self:
        home = _chosen_home() or installed_wheel()
        grpc_port, http_port = (port.getsockname()[1] for port in self._ports)
        command = [
            str(home / "bin/tritonserver"),
            f"--model-repository={self.repository.path}",
            f"--backend-directory={home / 'backends'}",
            f"--cache-directory={home / 'caches'}",
            f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}",
            "--model-control-mode=explicit",
            *(f"--load-model={name}" for name in self.models),
            "--disable-auto-complete-config",  # It would start each Python model twice.
            "--strict-readiness=false",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={grpc_port}",
            "--http-address=127.0.0.1",
            f"--http-port={http_port}",
            "--allow-metrics=false",
            # Shows the trace context to models, as request parameters.
            "--grpc-header-forward-pattern=^(traceparent|tracestate|x-.*)$",
            "--http-header-forward-pattern=^(traceparent|tracestate|x-.*)$",
            *flags,
            *self.args,
        ]
        env = {
            # The Python backend finds NumPy by the first python3 in PATH.
            "PATH": f"{TRITON_ENVIRONMENT / 'bin'}:{os.environ['PATH']}",
            "OPENBLAS_NUM_THREADS": "1",
            "TENSORLEASE_TEST_CONTROL": str(self._control),
        }
        self._spawn(command, env | self.env)
        self._wait_for_start(lambda: self._answers("health/ready"))
        return self

    def stop(self) -> int:
        """Stops Triton in good order, which takes seconds, and returns its exit status."""
        self.send_signal(signal.SIGTERM)
        return self.wait()

    def kill(self) -> None:
        super().kill()
        for leftover in SHM.glob(f"{self._shm_prefix}*"):
            leftover.unlink(missing_ok=True)

    def restart(self) -> None:
        """Kills Triton and starts another on the same ports, with the models that `load` loaded."""
        self.kill()
        self.start()

    def close(self) -> None:
        super().close()
        for port in self._ports:
            port.close()

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """GETs /v2/`path`, or POSTs `body` there, and returns the JSON answer."""
        connection = http.client.HTTPConnection(self.http_address, timeout=2 * DEADLINE)
        with contextlib.closing(connection):
            if body is None:
                connection.request("GET", f"/v2/{path}".rstrip("/"))
            else:
                connection.request("POST", f"/v2/{path}", json.dumps(body) if body else None)
            response = connection.getresponse()
            answer = response.read()
        if response.status != http.HTTPStatus.OK:
            raise TritonError(f"{path}: {response.status} {answer.decode(errors='replace')}")
        return json.loads(answer) if answer else None

    def load(self, *names: str) -> None:
        """Loads those of the models that are not loaded."""
        for name in names:
            if not self.is_loaded(name):
                self.reload(name)
            if name not in self.models:
                self.models.append(name)

    def reload(self, name: str) -> None:
        try:
            self.call(f"repository/models/{name}/load", {})
        except TritonError as error:
            if not ECHO_BACKEND.exists():
                error.add_note(f"Native models need {ECHO_BACKEND}: build the target triton_echo.")
            raise

    def unload(self, name: str) -> None:
        self.call(f"repository/models/{name}/unload", {})
        wait_until(lambda: not self.is_loaded(name), f"{name} to be unloaded")
        if name in self.models:
            self.models.remove(name)

    def is_loaded(self, name: str) -> bool:
        return self._answers(f"models/{name}/ready")

    def add_model(self, name: str, source: str | Path) -> str:
        """Loads or reloads a model from the text of a config.pbtxt, or from a model's folder."""
        if isinstance(source, Path):
            self.repository.copy(source, name)
        else:
            self.repository.write(name, source)
        self.reload(name)
        self.load(name)
        return name

    def registrations(self, prefix: str = "") -> list[str]:
        """The names of the registered regions, host and CUDA."""
        regions = self.call("systemsharedmemory/status") + self.call("cudasharedmemory/status")
        return sorted(region["name"] for region in regions if region["name"].startswith(prefix))

    def unregister_all(self) -> None:
        """Does what a careless neighbour does: drops everyone's host regions."""

        def is_done() -> bool:
            try:
                self.call("systemsharedmemory/unregister", {})
            except TritonError:
                # Triton refuses while it still counts a request that it has just answered.
                return False
            return True

        wait_until(is_done, "Triton to unregister all regions")

    def gate(self, model: str = "") -> Gate:
        """A closed gate: for requests with its `parameters`, or for all requests to `model`."""
        name = f"{model}.gate" if model else f"gate-{len(self._gates)}"
        self._gates.append(Gate(self._control / name))
        return self._gates[-1]

    def journal(self, model: str) -> list[dict[str, Any]]:
        """What a Python model has seen since `reset`. tests/models/README.md lists the keys."""
        path = self._control / f"{model}.journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        # A stream of the last test may note its end after the journal was emptied.
        return [it for it in map(json.loads, lines) if it.pop("began") > self._last_reset]

    def open_gates(self) -> None:
        for gate in self._gates:
            gate.open()

    def reset(self) -> None:
        """Opens the gates and empties the journals."""
        self._last_reset = time.monotonic()
        self.open_gates()
        for journal in self._control.glob("*.journal"):
            journal.unlink()

    def _answers(self, path: str) -> bool:
        try:
            self.call(path)
        except (ConnectionError, TritonError):
            return False
        return True


@functools.cache
def triton_version() -> str:
    """That of the Triton which the tests run. Only a running server tells it."""
    if _chosen_home() is None:
        return WHEEL_VERSION
    with contextlib.closing(Triton()) as triton:
        return str(triton._start([]).call("")["version"])


def triton_is_at_least(major: int, minor: int) -> bool:
    numbers = [int(number) for number in re.findall(r"\d+", triton_version())]
    return numbers[:2] >= [major, minor]


def client_shm_flags() -> tuple[str, ...]:
    """What that Triton needs to take shared memory. Earlier releases refuse the flag."""
    return ("--allow-client-shm=true",) if triton_is_at_least(2, 68) else ()


def _chosen_home() -> Path | None:
    if not (folder := os.environ.get("TENSORLEASE_TRITON")):
        return None
    if not os.access(Path(folder, "bin/tritonserver"), os.X_OK):
        raise RuntimeError(f"TENSORLEASE_TRITON is {folder}, which has no program bin/tritonserver")
    return Path(folder).absolute()


def installed_wheel() -> Path:
    """Finds the server in its wheel, and puts the Python backend's stub where Triton looks."""
    home = next(TRITON_ENVIRONMENT.glob("lib/python*/site-packages/pytriton/tritonserver"), None)
    if home is None:
        raise RuntimeError(f"no Triton in {TRITON_ENVIRONMENT}: ./dev test installs it")
    stub = home / "backends/python/triton_python_backend_stub"
    if not stub.exists():
        version = home.parents[2].name.removeprefix("python")
        partial = stub.with_suffix(f".{os.getpid()}")
        shutil.copy(home / "python_backend_stubs" / version / stub.name, partial)
        partial.chmod(0o755)
        partial.rename(stub)
    return home
