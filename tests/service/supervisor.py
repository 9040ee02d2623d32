"""systemd's side of its two protocols. tests/package has the real one."""

import contextlib
import socket
import subprocess

from support import DEADLINE


class Notifications:
    """Receives what sd_notify sends, one assignment at a time."""

    def __init__(self, path):
        self.env = {"NOTIFY_SOCKET": str(path)}
        self.seen = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(path))
        self._socket.settimeout(DEADLINE)
        self._unread = []

    def expect(self, start):
        """Skips to the next assignment that starts so, and returns its value."""
        while True:
            self._unread = self._unread or self._socket.recv(4096).decode().splitlines()
            self.seen.append(self._unread.pop(0))
            if self.seen[-1].startswith(start):
                return self.seen[-1].partition("=")[2]

    def expect_status(self, part):
        while part not in (status := self.expect("STATUS=")):
            pass
        return status

    def take_all(self):
        """Whatever has arrived and is unread."""
        self._socket.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                self._unread += self._socket.recv(4096).decode().splitlines()
        self._socket.settimeout(DEADLINE)
        unread, self._unread = self._unread, []
        return unread

    def close(self):
        self._socket.close()


def listen(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    return listener


def activate(daemon, sockets):
    """Starts the daemon with these sockets as descriptors 3 and on."""
    # Through higher numbers, since a socket may already have the number that another is to get.
    aside = " ".join(f"{900 + index}<&{it.fileno()}" for index, it in enumerate(sockets))
    in_place = " ".join(f"{3 + index}<&{900 + index}-" for index in range(len(sockets)))
    script = f'LISTEN_PID=$$ LISTEN_FDS={len(sockets)} exec "$@" {aside} {in_place}'
    with daemon.log_path.open("ab") as log:
        daemon.process = subprocess.Popen(
            ["bash", "-c", script, "bash", daemon.binary, *daemon.arguments],
            pass_fds=[it.fileno() for it in sockets],
            stderr=log,
            start_new_session=True,
        )
