"""What runs in the containers, as the host sees it, so that it is the same for each engine."""

import collections
import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from cluster.app import report_name
from cluster.node import DEADLINE
from support import wait_until

KEY = "sesame"
# How the command line of each container's program starts.
PROGRAMS = {
    "triton": b"/opt/triton/",
    "tensorlease": b"tensorlease\0serve",
    "app": b"python3\0/app",
}
SEPARATE_USERS = {"triton": 1000, "tensorlease": 10001, "app": 10002}
ONE_USER = dict.fromkeys(SEPARATE_USERS, 1000)


def shm_of(pid):
    return Path(f"/proc/{pid}/root/dev/shm")


def inside(pid, *command):
    """Runs a command in a process's container, as root."""
    enter = ["nsenter", f"--target={pid}", "--mount", "--net", "--pid", "--root", "--wd"]
    env = {"PATH": "/usr/local/bin:/usr/bin"}
    return subprocess.run([*enter, *command], env=env, capture_output=True, text=True, check=False)


def status(daemon):
    return json.loads(inside(daemon, "tensorlease", "status", "--json").stdout)


def region_list(triton, key):
    url = "http://127.0.0.1:8000/v2/systemsharedmemory/status"
    return json.loads(inside(triton, "curl", "--silent", f"-Hlease-key: {key}", url).stdout)


class Stack:
    """`counts` says how many of each container there should be."""

    USERS = SEPARATE_USERS

    def __init__(self, node, counts):
        self.node, self.counts = node, counts
        self._reports = node.mnt / "reports"
        shutil.rmtree(self._reports, ignore_errors=True)
        self._reports.mkdir()
        self._reports.chmod(0o777)

    def pids(self, container, beside=None):
        """Its processes: all, or those that share /dev/shm with the process `beside`."""
        found = []
        for pid in self.node.pids():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                matches = Path(f"/proc/{pid}/cmdline").read_bytes().startswith(PROGRAMS[container])
                if matches and (beside is None or shm_of(pid).samefile(shm_of(beside))):
                    found.append(pid)
        return sorted(found)

    def report(self, app):
        try:
            return json.loads((self._reports / report_name(app)).read_text())
        except (FileNotFoundError, ProcessLookupError):
            return {"right": 0}

    def all_reports(self):
        """Those of the programs that have ended too."""
        return [json.loads(path.read_text()) for path in self._reports.glob("*.json")]

    def figures(self):
        reports = self.all_reports()
        right, wrong = (sum(report[key] for report in reports) for key in ("right", "wrong"))
        errors = collections.Counter(error for report in reports for error in report["errors"])
        return f"{type(self).__name__}: {right} right answers, {wrong} wrong, errors {dict(errors)}"

    def wait(self, condition, what):
        # Each look takes processor time from the containers.
        return wait_until(lambda: time.sleep(0.5) or condition(), what, DEADLINE)

    def wait_for_answers(self):
        """Returns once every container runs, and every program has had more right answers."""
        first = {}

        def all_are_served():
            counts = {app: self.report(app)["right"] for app in self.pids("app")}
            served = [count >= first.setdefault(app, count) + 20 for app, count in counts.items()]
            return all(served) and all(len(self.pids(it)) == n for it, n in self.counts.items())

        self.wait(all_are_served, "every program to get answers")

    def assert_sound(self):
        """Programs are served, none was ever served wrongly, and only living ones have leases."""
        self.wait_for_answers()
        assert not any(report["wrong"] for report in self.all_reports())
        for daemon in self.pids("tensorlease"):
            self.assert_no_lease_is_left(daemon)

    def assert_gone(self):
        def is_gone():
            volumes = re.search("^/var/lib/.*shm", self.node.run("findmnt --list"), re.MULTILINE)
            return not volumes and not any(map(self.pids, self.counts))

        self.wait(is_gone, "the containers and their volumes to go")

    def assert_no_lease_is_left(self, daemon):
        held = {name for app in self.pids("app", daemon) for name in self.report(app)["leases"]}
        (triton,) = self.pids("triton", daemon)

        def surplus():
            files = {name for name in os.listdir(shm_of(daemon)) if not name.endswith("lock")}
            assert held <= files
            # The daemon has one region of its own, by which it knows its Triton.
            regions = {region["key"].lstrip("/") for region in region_list(triton, KEY)}
            leases = status(daemon).get("leases", [])
            return len(files - held) - 1, len(regions ^ files), len(leases) - len(held)

        self.wait(lambda: surplus() == (0, 0, 0), "files, registrations and leases to go")
