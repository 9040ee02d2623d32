"""What an operator sees of a program: the daemon's status, and Triton's own list of regions."""

import contextlib
import os

from support import wait_until
from support.triton import TritonError


def wait_for_triton(daemon):
    wait_until(lambda: daemon.status()["upstream"].get("ready"), "the daemon to find Triton")
    return daemon


def session_of(daemon, pid=None):
    """The status of a process's session, by default this one's. None if it has none."""
    wanted = pid or os.getpid()
    found = [each for each in daemon.status().get("sessions", []) if each.get("pid") == wanted]
    assert len(found) <= 1, found
    return found[0] if found else None


def leases(daemon):
    return daemon.status().get("leases", [])


def wait_for_requests(daemon, count, pid=None):
    """Waits until a process has that many requests that have not settled."""
    wait_until(
        lambda: (session_of(daemon, pid) or {}).get("in_flight", 0) == count,
        f"{count} request(s) in flight",
    )


def registrations_of(triton, file):
    """What Triton has registered of a file, under whatever name."""
    regions = triton.call("systemsharedmemory/status")
    return [region for region in regions if region["key"].lstrip("/") == file.path.name]


def is_mapped_by(triton, file):
    with open(f"/proc/{triton.pid}/maps") as maps:
        return str(file.path) in maps.read().split()


def forget_regions(triton):
    """Unregisters everything, which Triton refuses for a moment after each reply."""

    def attempt():
        with contextlib.suppress(TritonError):
            triton.unregister_all()
            triton.call("cudasharedmemory/unregister", {})
        return not triton.registrations()

    wait_until(attempt, "Triton to let go of its regions")
