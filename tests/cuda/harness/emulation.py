"""Watches and steers the emulated driver, through the folder that emulator/machine.h describes."""

import contextlib
import enum
import shutil
from typing import NamedTuple

from support import BUILD, wait_until

LIBRARIES = BUILD / "tests/cuda"
STALL = -1


class Status(enum.IntEnum):
    """Some of CUresult."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    DEVICE_UNAVAILABLE = 46
    ECC_UNCORRECTABLE = 214
    ILLEGAL_ADDRESS = 700
    NOT_SUPPORTED = 801


class Call(NamedTuple):
    pid: int
    thread: int
    # Without "_v2". The making of a context is on record as "context".
    function: str
    # Of the thread's current context, as an index in `Cuda.devices`; -1 if it has none.
    device: int
    status: int


class Emulation:
    def __init__(self, folder):
        if not (LIBRARIES / "libcuda.so.1").exists():
            raise RuntimeError(f"no libcuda.so.1 in {LIBRARIES}: build the target emulated_cuda")
        self.folder = folder
        # Processes of any user take part, and the build may lie where they cannot reach.
        folder.chmod(0o755)
        for name in ("memory", "faults", "switches", "lib"):
            (folder / name).mkdir()
            (folder / name).chmod(0o777 if name == "memory" else 0o755)
        for name in ("calls", "violations", "locks"):
            (folder / name).touch()
            (folder / name).chmod(0o666)
        for name in ("libcuda.so.1", "libtriton_preload.so"):
            shutil.copy(LIBRARIES / name, folder / "lib")
        self.env = {"EMULATED_CUDA_DIR": str(folder), "LD_LIBRARY_PATH": str(folder / "lib")}

    def reset(self):
        """Forgets the calls, the injected faults and the switches."""
        (self.folder / "calls").write_bytes(b"")
        for file in [*(self.folder / "faults").iterdir(), *(self.folder / "switches").iterdir()]:
            file.unlink()

    def switch_on(self, name):
        """Until the test's end. emulator/machine.h lists the names."""
        (self.folder / "switches" / name).touch()

    def calls(self, function=None, pid=None):
        """The calls made since `reset`, in order."""
        lines = (self.folder / "calls").read_text().split("\n")[:-1]
        calls = (
            Call(int(process), int(thread), name, int(device), int(status))
            for process, thread, name, device, status in map(str.split, lines)
        )
        return [c for c in calls if function in (None, c.function) and pid in (None, c.pid)]

    def count(self, function, pid=None):
        """How many of those succeeded, such as `count("cuIpcOpenMemHandle", client.pid)`."""
        return sum(call.status == 0 for call in self.calls(function, pid))

    def contexts(self, pid):
        """The devices on which a process has made a context."""
        return [call.device for call in self.calls("context", pid)]

    def take_violations(self):
        """The rules broken since the last call. Those that no test takes fail the test."""
        path = self.folder / "violations"
        violations = path.read_text().splitlines()
        path.write_bytes(b"")
        return violations

    def judge(self, daemon_pids):
        """Fails on a violation, and on a call from a daemon's main thread, which runs its loop."""
        violations = self.take_violations()
        assert not violations, f"the driver's rules were broken: {violations}"
        on_loop = [call for call in self.calls() if call.thread in daemon_pids]
        assert not on_loop, f"a daemon called CUDA on its loop: {on_loop}"

    @contextlib.contextmanager
    def failing(self, function, pid, status, *, sticky=False):
        """Makes a process's calls of a function fail. If sticky, its context stays broken."""
        fault = self.folder / "faults" / function
        staged = fault.with_suffix(".staged")
        staged.write_text(f"{pid} {int(status)} {int(sticky)}")
        staged.rename(fault)
        try:
            yield
        finally:
            fault.unlink()

    @contextlib.contextmanager
    def stalling(self, function, pid):
        """Holds a process's calls of a function. Yields a function that waits until one is held."""
        before = self.count("stall", pid)
        with self.failing(function, pid, STALL):
            yield lambda: wait_until(
                lambda: self.count("stall", pid) > before, f"a call of {function}"
            )
