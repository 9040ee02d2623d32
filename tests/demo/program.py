"""Runs the demo or the benchmark as ./dev does, and sees what it leaves behind."""

import contextlib
import fcntl
import mmap
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT, wait_until
from support.paths import SHM


class Program:
    def __init__(self, process, folder):
        self.process = process
        self._folder = folder
        self._shared_files = set()

    @contextlib.contextmanager
    def paused_at(self, text):
        """Holds the program once it has printed `text`, and notes the shared memory in use."""
        seen = b""
        while text.encode() not in seen:
            packet = self._read_packet()
            assert packet, f"it never printed {text!r}:\n{seen.decode()}"
            seen += packet
        self.process.send_signal(signal.SIGSTOP)
        try:
            self._note_shared_files()
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def finish(self, status=0):
        """Returns the rest of its output, once it has exited and nothing of it is left."""
        output = b"".join(iter(self._read_packet, b"")).decode()
        assert self.process.wait() == status, output
        assert "Traceback" not in output, output
        wait_until(lambda: not self.family(), "the program's processes to end")
        assert not list(self._folder.iterdir())
        assert not [file for file in self._shared_files if Path(file).exists()]
        return output

    def family(self):
        """The program and its descendants, which are known by the TMPDIR that they inherit."""
        mark = f"TMPDIR={self._folder}".encode()
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (process / "environ").read_bytes().split(b"\0"):
                    found.append(process)
        return found

    def _read_packet(self):
        """A read that is shorter than the packet would lose the rest."""
        return self.process.stdout.read(mmap.PAGESIZE)

    def _note_shared_files(self):
        for process in self.family():
            with contextlib.suppress(OSError):
                words = (process / "maps").read_text().split()
                self._shared_files |= {word for word in words if word.startswith(f"{SHM}/")}
        assert self._shared_files


@contextlib.contextmanager
def run_program(module, *arguments):
    """Starts it in a process group of its own, as a shell does, with both outputs on one pipe."""
    # Not pytest's tmp_path, which is too long for the daemon's socket.
    with tempfile.TemporaryDirectory() as folder:
        # A pipe with room for one packet, so the program is never more than one write ahead of us.
        reader, writer = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, mmap.PAGESIZE)
        path = f"{ROOT}/client-stubs/python/src:{ROOT}/tests"
        with subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            env={**os.environ, "PYTHONPATH": path, "TMPDIR": folder},
            stdout=writer,
            stderr=subprocess.STDOUT,
            process_group=0,
        ) as process:
            os.close(writer)
            process.stdout = os.fdopen(reader, "rb", buffering=0)
            try:
                yield Program(process, Path(folder))
            finally:
                process.terminate()
