"""The suite's end of a driver. README.md has the protocol."""

import concurrent.futures
import contextlib
import itertools
import json
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from conformance import tensors
from conformance.languages import driver_command, environment_of
from support import DEADLINE


class Failure(Exception):
    """The library reported an error."""

    def __init__(self, error):
        super().__init__(error)
        self.reason = error["reason"]
        self.outcome = error.get("outcome")
        self.retryable = error.get("retryable", False)
        self.message = error.get("message", "")


@contextlib.contextmanager
def refused(reason, *words, **attributes):
    """Expects a failure with this reason and these attributes, whose message has these words."""
    with pytest.raises(Failure) as caught:
        yield
    failure = caught.value
    assert failure.reason == reason, failure
    assert {name: getattr(failure, name) for name in attributes} == attributes, failure
    assert all(word in failure.message for word in words), failure


def _unless_failed(reply):
    if reply.get("error"):
        raise Failure(reply["error"])
    return reply


class Result(dict):
    """A model's outputs by name."""

    def __init__(self, reply, folder):
        outputs = reply.get("outputs") or {}
        super().__init__({name: tensors.decode(each, folder) for name, each in outputs.items()})
        self.request_id = reply.get("request_id", "")
        self.version = reply.get("version", "")
        self.parameters = reply.get("parameters") or {}


class Call(concurrent.futures.Future):
    """A command that has been sent."""

    def __init__(self, driver, number):
        super().__init__()
        self.driver = driver
        self.number = number

    def reply(self):
        return _unless_failed(self.result(2 * DEADLINE))

    def outputs(self):
        return Result(self.reply(), self.driver.folder)

    def results(self):
        """Those of a command with `times`, none of which may have failed."""
        replies = self.reply()["results"]
        return [Result(_unless_failed(each), self.driver.folder) for each in replies]

    def give_up(self):
        self.driver.send("cancel", target=self.number).reply()


class Handle:
    """An object that a driver keeps: a client, model, lease, pool, view, sequence or stream."""

    def __init__(self, driver, name=None):
        self.driver = driver
        self.name = name

    def start(self, op, **fields):
        if self.name:
            fields["on"] = self.name
        return self.driver.send(op, **fields)

    def call(self, op, **fields):
        return self.start(op, **fields).reply()

    def make(self, op, **fields):
        made = Handle(self.driver, f"{op}-{next(self.driver.numbers)}")
        self.call(op, **fields, **{"as": made.name})
        return made

    def model(self, name, **fields):
        return self.make("model", name=name, **fields)

    def infer(self, inputs, **options):
        return self.start("infer", inputs=inputs, options=options).outputs()

    def run(self, inputs=None, **options):
        """Runs a lease, after writing inputs to it if there are any."""
        if inputs:
            self.call("write", inputs=inputs)
        return self.start("run", options=options).outputs()

    def step(self, value, **fields):
        """Takes a sequence one step, on a number or a lease, and returns the sum."""
        if isinstance(value, Handle):
            fields["lease"] = value.name
        else:
            fields["inputs"] = {"INPUT0": tensors.ints(value)}
        return self.start("step", **fields).outputs()["OUTPUT0"].item()

    def parts(self):
        """Iterates over a stream."""
        while not (reply := self.call("next")).get("done"):
            yield Result(reply, self.driver.folder)

    def close(self):
        self.call("close")


class Driver:
    """A driver's process. `env` adds to its environment, and `wrapper` goes before its command."""

    def __init__(self, language, env=None, wrapper=()):
        environment = environment_of(language) | (env or {})
        command = [*wrapper, *driver_command(language)]
        self.folder = Path(tempfile.mkdtemp(prefix=f"{language}-driver-"))
        self.numbers = itertools.count(1)
        self._calls = {}
        self._sending = threading.Lock()
        self._ended = False
        with (self.folder / "stderr").open("wb") as stderr:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()

    @property
    def alive(self):
        return self.process.poll() is None

    def connect(self, **fields):
        return Handle(self).make("connect", **fields)

    def send(self, op, **fields):
        if "inputs" in fields:
            arrays = fields["inputs"].items()
            fields["inputs"] = {name: tensors.encode(each, self.folder) for name, each in arrays}
        call = Call(self, next(self.numbers))
        line = json.dumps({"id": call.number, "op": op, **fields}, ensure_ascii=False) + "\n"
        with self._sending:
            assert not self._ended, self._obituary()
            self._calls[call.number] = call
            self.process.stdin.write(line.encode())
            self.process.stdin.flush()
        return call

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        """Unless it has ended already, the driver must exit in good order."""
        was_alive = self.alive
        try:
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()
            assert self.process.wait(DEADLINE) == 0 or not was_alive, self._obituary()
        finally:
            self.kill()
            self._reader.join()
            self.process.stdout.close()
            shutil.rmtree(self.folder)

    def _read_replies(self):
        try:
            for line in self.process.stdout:
                reply = json.loads(line)
                self._calls.pop(reply["id"]).set_result(reply)
        except (ValueError, KeyError):
            self.kill()
            raise
        finally:
            self.process.wait()
            with self._sending:
                self._ended = True
            for call in self._calls.values():
                call.set_exception(ChildProcessError(self._obituary()))

    def _obituary(self):
        said = (self.folder / "stderr").read_text(errors="replace")[-4000:]
        return f"the driver exited with status {self.process.returncode}:\n{said}"
