"""The ways to send a case's requests. Each waits for conditions, so its outcome is fixed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from differential.calls import Answers, Call, Failure, Request
from differential.native_api import NativeApi
from differential.triton_api import TritonApi
from support import DEADLINE, Gate, Triton, wait_until

Api = TritonApi | NativeApi


@dataclass
class Outcome:
    answers: list[Answers]
    """For each request."""
    widest: int | None = None
    """The most requests that the model had in one batch, or at one time."""


@dataclass
class Run:
    """One API's turn at a case."""

    triton: Triton
    api: Api
    patience: float = DEADLINE
    """Seconds, for the whole turn."""
    started: float = field(default_factory=time.monotonic)

    @property
    def time_left(self) -> float:
        return max(0, self.started + self.patience - time.monotonic())

    def collect(self, calls: Sequence[Call]) -> list[Answers]:
        return [call.result(self.time_left) for call in calls]

    def wait_for(self, condition, what: str) -> None:
        wait_until(condition, what, self.time_left)


def one_by_one(run: Run, requests: Sequence[Request]) -> Outcome:
    return Outcome([run.collect(run.api.send([it], stream=it.decoupled))[0] for it in requests])


def burst(run: Run, requests: Sequence[Request]) -> Outcome:
    return Outcome(run.collect(run.api.send(requests)))


def stream(run: Run, requests: Sequence[Request]) -> Outcome:
    return Outcome(run.collect(run.api.send(requests, stream=True)))


def batched(run: Run, requests: Sequence[Request], *, model: str, on_stream: bool) -> Outcome:
    """For a model that runs batches.py."""
    before = len(run.triton.journal(model))
    answers = run.collect(run.api.send(requests, stream=on_stream))
    widths = [it["width"] for it in run.triton.journal(model)[before:] if it["event"] == "batch"]
    return Outcome(answers, max(widths, default=0))


def all_at_once(run: Run, requests: Sequence[Request], *, model: str, on_stream: bool) -> Outcome:
    """No request is answered until the model has them all."""
    with run.triton.gate(model) as gate:
        calls = run.api.send(requests, stream=on_stream)
        try:
            run.wait_for(lambda: gate.arrivals == len(calls), f"{len(calls)} requests at once")
        except AssertionError as error:
            raise AssertionError(f"{error}: the model has {gate.arrivals}") from None
        widest = gate.arrivals
    return Outcome(run.collect(calls), widest)


def overflow(run: Run, requests: Sequence[Request], *, model: str, room: int) -> Outcome:
    """Sends equal requests to a busy model whose queue keeps `room`. Failures are listed last."""
    with run.triton.gate(model) as gate:
        held = occupy(run, gate, requests[0])
        calls = run.api.send(requests)
        surplus = len(calls) - room
        run.wait_for(lambda: sum(it.done.is_set() for it in calls) >= surplus, "the refusals")
    run.collect([held])
    return Outcome(sorted(run.collect(calls), key=lambda it: isinstance(it[0], Failure)))


def occupy(run: Run, gate: Gate, request: Request) -> Call:
    """Returns a call that stands at the gate. On a slow machine one can expire on its way."""
    calls = run.api.send([request])

    def has_arrived() -> bool:
        if calls[-1].done.is_set():
            calls.extend(run.api.send([request]))
        return gate.arrivals > 0

    run.wait_for(has_arrived, "a request to reach the gate")
    return calls[-1]
