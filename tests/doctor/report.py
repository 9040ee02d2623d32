"""Runs `tensorlease doctor`, and reads its checklist."""

import os
import re
import subprocess

import pytest

import tensorlease
from support import DEADLINE, daemon_binary

WELL, FAULTY, DOWN = 0, 1, 2
STRANGER = 54321

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


class Report:
    def __init__(self, result):
        self.status = result.returncode
        self.text = result.stdout + result.stderr
        self._lines = re.findall(r"^(ok|note|FAIL) +(\S+) +(.*)$", result.stdout, re.MULTILINE)

    def __repr__(self):
        return self.text

    def marked(self, mark):
        """What each step with that mark says."""
        steps = {}
        for own_mark, step, text in self._lines:
            if own_mark == mark:
                steps[step] = f"{steps[step]}\n{text}" if step in steps else text
        return steps

    def only_fault(self, step):
        """What that step says. No other may have failed, but for the socket of an absent daemon."""
        faults = self.marked("FAIL")
        if self.status == DOWN and step != "socket":
            assert "not running" in faults.pop("socket")
        assert list(faults) == [step], self.text
        assert self.status != WELL
        return faults[step]


def doctor(socket, *arguments, wrapper=(), stdin=None, env=None):
    """With no socket, the arguments must lead to one."""
    flags = ["--socket", socket] if socket else []
    return Report(
        subprocess.run(
            [*wrapper, daemon_binary(), "doctor", *flags, *arguments],
            input=stdin,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=DEADLINE,
            check=False,
        )
    )


def first_lease_error(daemon, byte_size=4096):
    with (
        tensorlease.connect(socket=daemon.socket) as client,
        pytest.raises(tensorlease.Error) as caught,
    ):
        client.lease(byte_size)
    return str(caught.value)
