"""Runs the cases of a GoogleTest program one by one, and does for them what needs the harness.

A case asks by writing a line to its standard input, which is a socket: the name of a method of
`Servant` and its arguments, between tabs. It gets the method's result back as one line.
"""

import os
import signal
import socket
import subprocess
import tempfile

import pytest

from support import BUILD, DEADLINE, wait_until
from support.repository import identity_config


def cases_of(program):
    """The names of a built program's cases."""
    path = BUILD / "bin" / program
    if not path.exists():
        return [f"{program} is not built"]
    listing = subprocess.check_output([path, "--gtest_list_tests"], text=True, timeout=DEADLINE)
    names = []
    suite = ""
    for line in listing.splitlines():
        if line.startswith(" "):
            names.append(suite + line.strip())
        else:
            suite = line
    return names


def run_case(program, case, servant, env=None, wrapper=()):
    command = [*wrapper, BUILD / "bin" / program, f"--gtest_filter={case}"]
    env = {**os.environ, **(env or {}), "TENSORLEASE_SOCKET": servant.daemon.socket}
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        tempfile.TemporaryDirectory() as gates,
    ):
        # A gate that a killed case left closed would hold a model of the shared Triton for good.
        env["TMPDIR"] = gates
        process = subprocess.Popen(
            command, env=env, stdin=theirs, stdout=log, stderr=log, start_new_session=True
        )
        try:
            theirs.close()
            servant.pid = process.pid
            with ours.makefile("r") as questions:
                for question in questions:
                    method, *arguments = question.removesuffix("\n").split("\t")
                    ours.sendall(f"{getattr(servant, method)(*arguments)}\n".encode())
            process.wait(DEADLINE)
        finally:
            servant.continue_daemon()
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            output = log.read()
            print(output)
    if process.returncode != 0 or f"[       OK ] {case} " not in output:
        pytest.fail(f"{case} exited with {process.returncode}:\n{output}", pytrace=False)


class Servant:
    """What a case can ask for."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.triton = daemon.triton
        self.pid = None

    def load(self, model):
        self.triton.load(model)

    def add_identity(self, model, datatype, dims):
        """Loads a model, or reloads it with other tensors, behind the client's back."""
        self.triton.add_model(model, identity_config(datatype, [int(dims)]))

    def journal(self, model, key):
        """One key of each entry of a model's journal, between spaces."""
        return " ".join(str(entry.get(key)) for entry in self.triton.journal(model))

    def calls(self):
        return sum(int(session["calls"]) for session in self.daemon.status()["sessions"])

    def registrations(self):
        return self.daemon.status()["counters"]["registrations"]

    def sessions(self):
        return " ".join(session["name"] for session in self.daemon.status()["sessions"])

    def sequences(self):
        return sum(int(session["sequences"]) for session in self.daemon.status()["sessions"])

    def sent_to_triton(self):
        counters = self.daemon.status()["counters"]
        return sum(int(counters[f"{route}_requests"]) for route in ("grpc", "http", "stream"))

    def waiting(self):
        return self.daemon.status()["memory"][0]["waiting"]

    def files(self):
        return len(self.daemon.files())

    def await_nothing_left(self):
        self.daemon.wait_until_empty()

    def pause_daemon(self):
        self.daemon.send_signal(signal.SIGSTOP)

    def continue_daemon(self):
        if self.daemon.running:
            self.daemon.send_signal(signal.SIGCONT)

    def stop_daemon(self):
        self.daemon.stop()

    def kill_daemon(self):
        self.daemon.kill()

    def hand_over(self):
        self.daemon.hand_over()

    def await_resumption(self):
        def resumed():
            return [s["awaiting_resume"] for s in self.daemon.status()["sessions"]] == [False]

        wait_until(resumed, "the client to resume its session")

    def start_daemon(self):
        self.daemon.start()

    def start_triton(self):
        self.triton.start()
