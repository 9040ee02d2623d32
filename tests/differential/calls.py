"""Requests and answers in a form that belongs to no API."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from api.tensors import as_array
from support import DEADLINE


@dataclass(frozen=True)
class Request:
    model: str
    inputs: Mapping[str, np.ndarray]
    outputs: Sequence[str] = ()
    """With none, the model returns all that it has."""
    version: str = ""
    id: str = ""
    parameters: Mapping[str, bool | int | str] = field(default_factory=dict)
    sequence: int | str = 0
    start: bool = False
    end: bool = False
    decoupled: bool = False
    """Its model is, so it goes on a stream and needs an id of its own."""
    shared_memory: bool = False
    """Its inputs and the outputs that it names lie there, if the API allows it."""
    malformed: bool = False
    """It contradicts its model's configuration."""

    def __str__(self) -> str:
        inputs = {name: f"{array.dtype}{list(array.shape)}" for name, array in self.inputs.items()}
        return str({name: it for name, it in (vars(self) | {"inputs": inputs}).items() if it})


@dataclass(frozen=True)
class Output:
    datatype: str
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True)
class Response:
    model: str
    version: str
    id: str
    outputs: Mapping[str, Output]
    parameters: Mapping[str, object]


@dataclass(frozen=True)
class Failure:
    text: str
    """Triton's words, or the daemon's if it passes on none."""
    code: str = ""
    """A gRPC code, or a reason of the native API. Triton's streams have none."""


Answers = list[Response | Failure]


class Call:
    """Collects the answers to one request, from whichever thread reads them."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.answers: Answers = []
        self.rooms: dict[str, int] = {}
        """The offsets of the outputs that lie in shared memory."""
        self.done = threading.Event()

    def finish(self, *last: Response | Failure) -> None:
        self.answers += last
        self.done.set()

    def result(self, timeout: float = DEADLINE) -> Answers:
        assert self.done.wait(timeout), f"{self.request} hangs after {self.answers}"
        return self.answers

    def numbers(self) -> list[int | str]:
        """Of each answer, the first INT32 of OUTPUT0 or else the error's text."""
        return [
            it.text
            if isinstance(it, Failure)
            else int(np.frombuffer(it.outputs["OUTPUT0"].data, np.int32)[0])
            for it in self.result()
        ]


def one_number(model: str, value: int, *, batched: bool = False, **fields) -> Request:
    return Request(model, {"INPUT0": as_array([[value]] if batched else [value])}, **fields)


def steps(model: str, sequence: int | str, values: Sequence[int], **fields) -> list[Request]:
    """A whole sequence."""
    return [
        one_number(
            model,
            value,
            id=f"{sequence}.{index}",
            sequence=sequence,
            start=index == 0,
            end=index == len(values) - 1,
            **fields,
        )
        for index, value in enumerate(values)
    ]


def round_robin(sequences: Sequence[Sequence[Request]]) -> list[Request]:
    return [step for turn in zip(*sequences, strict=True) for step in turn]
