"""systemd's side of its two protocols. tests/package has the real one."""

import queue
import socket
import subprocess
import threading
import time

from support import DEADLINE


class Notifications:
    """Receives what sd_notify sends, one assignment at a time."""

    def __init__(self, path):
        self.env = {"NOTIFY_SOCKET": str(path)}
        self.seen = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(path))
        self._unread = queue.SimpleQueue()
        # The socket holds only a few messages, and a daemon would wait for room in it.
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def expect(self, start):
        """Skips to the next assignment that starts so, and returns its value."""
        deadline = time.monotonic() + DEADLINE
        while True:
            self.seen.append(self._unread.get(timeout=max(deadline - time.monotonic(), 0)))
            if self.seen[-1].startswith(start):
                return self.seen[-1].partition("=")[2]

    def expect_status(self, part):
        """Waits until the latest status has this in it, and returns it."""
        statuses = [line for line in self.seen if line.startswith("STATUS=")]
        status = statuses[-1] if statuses else ""
        while part not in status:
            status = self.expect("STATUS=")
        return status

    def all_so_far(self):
        self._send(b"MARK=1")
        self.expect("MARK=1")
        return self.seen

    def close(self):
        self._send(b"")
        self._reader.join()
        self._socket.close()

    def _send(self, message):
        self._socket.sendto(message, self.env["NOTIFY_SOCKET"])

    def _read(self):
        while message := self._socket.recv(4096):
            for assignment in message.decode().splitlines():
                self._unread.put(assignment)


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
