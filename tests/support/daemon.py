"""A running `tensorlease serve`."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from support.paths import SHM, daemon_binary
from support.process import Server, as_user
from support.triton import Triton, TritonError
from support.waiting import DEADLINE, wait_until

# For `status` and `health`, whose own 5 s can pass in a stall of a loaded machine.
PATIENTLY = f"--timeout={DEADLINE / 2:g}s"


class Daemon(Server):
    """A daemon on a socket of its own, in front of a Triton or of a gRPC address.

    `http` is True for that Triton's HTTP port, or an address. `config` has the keys of the
    configuration file. `wrapper` is a command that the daemon's is appended to; it must exec it.
    """

    def __init__(
        self,
        upstream: Triton | str,
        *,
        http: bool | str = False,
        config: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        uid: int | None = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        super().__init__("daemon")
        self.triton = upstream if isinstance(upstream, Triton) else None
        self._place_socket(self.directory)
        self.env = dict(env or {})
        self.region_prefix = ""
        self.binary = daemon_binary()
        self._wrapper = list(wrapper)

        address = upstream if isinstance(upstream, str) else upstream.grpc_address
        self.arguments = ["serve", "--socket", self.socket, "--upstream", address]
        if http is True:
            assert self.triton, "http=True needs a Triton"
            http = self.triton.http_address
        self._expects_http = bool(self.triton and http == self.triton.http_address)
        if http:
            self.arguments += ["--upstream-http", http]
        if config is not None:
            (self.directory / "config.yaml").write_text(json.dumps(config, indent=2))
            self.arguments += ["--config", str(self.directory / "config.yaml")]
        if uid is not None:
            os.chown(self.directory, uid, uid)
            # The build may lie where that user cannot reach.
            self.binary = Path(shutil.copy(self.binary, self.directory))
            self._wrapper += as_user(uid)

    def move_socket(self, folder: Path) -> None:
        """Has the next start put the socket, and the files beside it, in another folder."""
        self._place_socket(folder)
        self.arguments[self.arguments.index("--socket") + 1] = self.socket

    def start(self, *, wait_for_upstream: bool = True) -> Self:
        """Returns once the daemon answers and, if its Triton runs, has found it on every route."""
        self.launch()
        self._wait_for_start(lambda: _accepts(self.socket) and _accepts(self.lane))
        status = self.status()
        self.region_prefix = status["region_prefix"]
        if wait_for_upstream and self.triton and self.triton.running and not self._ready(status):
            self.wait_for_upstream()
        return self

    def launch(self) -> None:
        """Starts the process, and does not wait for it."""
        self._spawn([*self._wrapper, self.binary, *self.arguments], self.env)

    def wait_for_upstream(self) -> None:
        wait_until(lambda: self._ready(self.status()), "the daemon to find Triton")

    def stop(self) -> None:
        """Sends SIGTERM, and checks that the daemon exits with 0 and leaves nothing behind."""
        self.end(signal.SIGTERM)
        left = [*self._all_files(), *self._all_registrations()]
        left += [path for path in (self.socket, self.lane, self.state_path) if os.path.exists(path)]
        assert not left, f"the daemon left {left}:\n{self.log()}"

    def end(self, number: int) -> None:
        """Ends the daemon by a signal. Unless that is SIGKILL, it must exit with 0."""
        if self.running:
            self.send_signal(number)
        status = self.wait()
        expected = -number if number == signal.SIGKILL else 0
        assert status == expected, f"the daemon exited with status {status}:\n{self.log()}"

    def hand_over(self) -> None:
        """Ends the daemon in good order, with its leases left for the one that `start` starts."""
        self.end(signal.SIGUSR2)

    def restart(self, number: int = signal.SIGKILL) -> None:
        """Ends the daemon by a signal, and starts its successor on the same socket."""
        self.end(number)
        self.start()

    def close(self) -> None:
        """Stops the daemon unless it was stopped or killed, then removes whatever is left."""
        try:
            if self.process:
                self.stop()
        finally:
            super().close()
            for file in self._all_files():
                file.unlink(missing_ok=True)
            wait_until(self._unregister_leftovers, "Triton to let go of the daemon's regions")

    def run(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        """Runs a subcommand against this daemon."""
        return subprocess.run(
            [self.binary, *arguments],
            env={**os.environ, "TENSORLEASE_SOCKET": self.socket},
            capture_output=True,
            text=True,
            timeout=DEADLINE,
            check=False,
        )

    def status(self) -> dict[str, Any]:
        """`tensorlease status --json`: a GetStatusResponse."""
        result = self.run("status", "--json", PATIENTLY)
        answered = result.returncode in (0, 1) and result.stdout
        assert answered, f"status failed: {result.stdout}{result.stderr}\n{self.log()}"
        status: dict[str, Any] = json.loads(result.stdout)
        return status

    def files(self) -> list[Path]:
        """The leases' files in /dev/shm."""
        return [file for file in self._all_files() if self._is_lease(file.name)]

    def registrations(self) -> list[str]:
        """The leases' regions in Triton."""
        return [name for name in self._all_registrations() if self._is_lease(name)]

    def descriptors(self) -> list[str]:
        """What each of the daemon's open descriptors refers to."""
        targets = []
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(link))
        return sorted(targets)

    def resident_bytes(self) -> int:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

    def peak_bytes(self) -> int:
        """The most memory that it has had resident."""
        fields = Path(f"/proc/{self.pid}/status").read_text().split()
        return 1024 * int(fields[fields.index("VmHWM:") + 1])

    def wait_until_empty(self) -> None:
        """Waits until no session, lease, file or registration is left."""
        wait_until(lambda: not self.files(), "the leases' files to go")
        wait_until(lambda: not self.registrations(), "the leases' registrations to go")
        wait_until(lambda: not self.status().get("leases"), "the leases to go")
        wait_until(lambda: not self.status().get("sessions"), "the sessions to go")

    def _place_socket(self, folder: Path) -> None:
        self.socket = str(folder / "tensorlease.sock")
        self.lane = f"{self.socket}.lane"
        self.state_path = Path(f"{self.socket}.state")
        self.target = f"unix://{self.socket}"

    def _ready(self, status: Mapping[str, Any]) -> bool:
        upstream = status["upstream"]
        routed = upstream.get("http_in_use") or not self._expects_http
        return bool(upstream.get("ready") and routed)

    def _is_lease(self, name: str) -> bool:
        return name != f"{self.region_prefix}lock" and ".canary" not in name

    def _all_files(self) -> list[Path]:
        return sorted(SHM.glob(f"{self.region_prefix}*")) if self.region_prefix else []

    def _all_registrations(self) -> list[str]:
        if not (self.region_prefix and self.triton and self.triton.running):
            return []
        return self.triton.registrations(self.region_prefix)

    def _unregister_leftovers(self) -> bool:
        """Triton refuses while a request that has just passed its gate still uses a region."""
        for name in self._all_registrations():
            assert self.triton
            kind = "cuda" if name in self._cuda_registrations() else "system"
            with contextlib.suppress(TritonError):
                self.triton.call(f"{kind}sharedmemory/region/{name}/unregister", {})
        return not self._all_registrations()

    def _cuda_registrations(self) -> list[str]:
        assert self.triton
        return [region["name"] for region in self.triton.call("cudasharedmemory/status")]


def _accepts(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


def replace_triton(triton: Triton, daemons: Sequence[Daemon]) -> None:
    """Puts an empty Triton in the place of one that must still be running."""
    assert triton.running
    triton.models = []
    triton.kill()
    wait_until(
        lambda: not any(it.status()["upstream"]["ready"] for it in daemons),
        "the daemons to miss Triton",
    )
    triton.start()
    for daemon in daemons:
        daemon.wait_for_upstream()
