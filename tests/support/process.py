"""What Triton and the daemon have in common: a folder, a log and a process group of their own."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from support.waiting import wait_until


def as_user(uid: int, groups: Sequence[int] = ()) -> list[str]:
    """The prefix that runs a command as `uid`, with the gid of the same number. Needs root."""
    extra = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", extra, "--pdeathsig=keep"]


def reserve_port(number: int = 0) -> socket.socket:
    """Binds a free loopback port. A server can listen on it, but the kernel gives it to no one."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", number))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    successor = socket.socket()
    successor.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        successor.bind(holder.getsockname())
    except OSError:
        # gVisor heeds the option only if it was set before binding.
        holder.close()
        successor.bind(("127.0.0.1", 0))
        return successor
    successor.close()
    return holder


class Server:
    """A server process that can be started again once it has ended. `with` starts and closes it."""

    def __init__(self, name: str) -> None:
        self.name = name
        # Short, since a socket's path has at most 107 bytes, and open to other uids.
        self.directory = Path(tempfile.mkdtemp(prefix=f"{name}-"))
        self.directory.chmod(0o755)
        self.log_path = self.directory / "log"
        self.log_path.touch()
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> Self:
        raise NotImplementedError

    def close(self) -> None:
        """Ends the process, if it runs, and removes the folder."""
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self if self.running else self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def running(self) -> bool:
        if self.process is None or self.process.returncode is not None:
            return False
        # Only `kill` reaps it, so that until then its number cannot pass to another process.
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    @property
    def pid(self) -> int:
        assert self.process, f"{self.name} is not running"
        return self.process.pid

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)
        if number == signal.SIGSTOP:
            # Its threads run on for a moment, and could still answer.
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def wait(self) -> int:
        """Waits for the process to end, kills what is left of its group, and returns its status."""
        assert self.process, f"{self.name} is not running"
        process = self.process
        wait_until(lambda: not self.running, f"{self.name} to exit")
        self.kill()
        return process.returncode

    def kill(self) -> None:
        """Sends SIGKILL to the process and its children."""
        if self.process and self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.process = None

    def _spawn(self, command: Sequence[str | Path], env: Mapping[str, str]) -> None:
        assert not self.running, f"{self.name} is running already"
        self.kill()
        # The kernel sends this signal when the starting thread ends, so only the main one asks.
        on_main_thread = threading.current_thread() is threading.main_thread()
        tether = ["setpriv", "--pdeathsig=TERM"] if on_main_thread else []
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*tether, *command],
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _wait_for_start(self, started: Callable[[], bool]) -> None:
        wait_until(lambda: not self.running or started(), f"{self.name} to start")
        if not self.running:
            raise RuntimeError(f"{self.name} exited with status {self.wait()}:\n{self.log()}")
