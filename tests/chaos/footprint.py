"""What a process holds, as /proc tells it."""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from support import wait_until

# Longer than the daemon keeps an idle connection to Triton.
QUIET_SECONDS = 1.2


@dataclass(frozen=True)
class Footprint:
    memory_kib: int
    """Resident and anonymous, so neither code nor leases."""
    descriptors: int
    mappings: int
    shared_mappings: int
    """Those of files in /dev/shm."""

    @classmethod
    def of(cls, pid):
        process = Path(f"/proc/{pid}")
        memory = re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())
        maps = (process / "maps").read_text()
        descriptors = len(os.listdir(process / "fd"))
        return cls(int(memory[1]), descriptors, maps.count("\n"), maps.count(" /dev/shm/"))


def at_rest(processes):
    """The footprint of each named pid, at the moment when it has the fewest descriptors open."""
    samples = {name: [] for name in processes}
    end = time.monotonic() + QUIET_SECONDS
    while time.monotonic() < end:
        for name, pid in processes.items():
            samples[name].append(Footprint.of(pid))
        time.sleep(0.05)
    return {name: min(taken, key=lambda it: it.descriptors) for name, taken in samples.items()}


def broken_sockets(pid):
    """How many of its sockets are no longer connected to anything."""
    process = Path(f"/proc/{pid}")
    tables = [(process / "net" / name).read_text() for name in ("tcp", "tcp6", "unix")]
    listed = set(" ".join(tables).split())
    links = []
    for link in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(link))
    return sum(inode not in listed for inode in re.findall(r"socket:\[(\d+)]", " ".join(links)))


def back_at(baseline, name, pid, broken_allowed=0):
    """Waits until the process has no more descriptors and shared mappings than it had."""

    def footprint_if_back():
        now = Footprint.of(pid)
        most = baseline.descriptors + min(broken_allowed, broken_sockets(pid))
        has_more = now.descriptors > most or now.shared_mappings > baseline.shared_mappings
        return None if has_more else now

    with contextlib.suppress(AssertionError):
        return wait_until(footprint_if_back)
    raise AssertionError(f"{name} went from {baseline} to {Footprint.of(pid)}")
