"""Runs worker.py somewhere else, and asks it how it fares."""

import contextlib
import json
import subprocess

from support import DEADLINE, wait_until


class Load:
    def __init__(self, command, env=None):
        self.process = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.leases = self.report()["leases"]
        assert len(self.leases) == 2

    def report(self):
        self.ask()
        return self.answer()

    def ask(self):
        """The worker answers as soon as its present request has ended."""
        print(file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        assert line, "the worker has exited"
        return json.loads(line)

    def assert_undisturbed(self, errors_allowed=0):
        """It goes on getting right answers, through the leases that it began with."""
        enough = self.report()["answers"] + 10
        wait_until(lambda: self.report()["answers"] >= enough, "the worker to get answers")
        report = self.report()
        assert report["leases"] == self.leases
        assert len(report["errors"]) <= errors_allowed, report["errors"]

    def close(self):
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait(DEADLINE)
        self.process.stdout.close()
