"""The keyword arguments that several methods share, and their translation for the daemon."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from tensorlease import _cuda
from tensorlease._datatypes import Shape, as_shape
from tensorlease._deadline import deadline_after, seconds
from tensorlease._errors import Error, invalid
from tensorlease._lease_cache import WaitLimit
from tensorlease._model_info import ModelInfo, unknown_tensor
from tensorlease._region import HOST, Placement
from tensorlease.v1 import tensorlease_pb2 as pb

Memory = Literal["host", "cuda", "auto"]
Parameter = bool | int | float | str
Bound = tuple[str, bool, Shape, int, Placement | None]
"""A TensorBound: name, is_output, shape, byte size, and placement, or None for inline."""


class RequestOptions(TypedDict, total=False):
    """The options of every request."""

    id: str
    """Triton's request id, echoed in the result."""
    priority: int
    """Triton's priority level; 1 is the highest."""
    queue_timeout: float | None
    """The longest wait, in seconds, in the daemon's queue, and in Triton's if the model allows."""
    parameters: Mapping[str, Parameter]
    headers: Mapping[str, str]
    """Sent to Triton as HTTP or gRPC headers. Names that the protocols use are refused."""
    split: bool
    """Allows any number of independent rows, which the daemon sends to Triton in batches."""
    traceparent: str
    tracestate: str
    cuda_stream: Any
    """The stream on which GPU tensors are being written. Default: the default stream."""


class LayoutOptions(TypedDict, total=False):
    """Which tensors get room in a lease, how much, and where.

    An output that outgrows its room fails with OUTPUT_TOO_SMALL. If an input and an output have the
    same name, a size that is given to `model.lease` applies to the input.
    """

    shapes: Mapping[str, Sequence[int]]
    """The largest shapes, for variable dimensions. Naming an optional input includes it."""
    byte_sizes: Mapping[str, int]
    """Room in bytes, for an output or for strings. Each string takes its length plus 4."""
    outputs: Sequence[str]
    """The outputs to return. Default: all."""
    classification: Mapping[str, int]
    """Outputs to return as their top classes, and how many."""
    inline: Sequence[str]
    """Tensors to send in the request or response, instead of in the lease."""
    memory: Memory | Mapping[str, Memory]
    device: int | str | Mapping[str, int | str] | None
    """A GPU's UUID, or its ordinal in this process. Default: 0."""
    split: bool
    """Allows more rows than the model's `max_batch_size`, and splits every request."""


class InferOptions(RequestOptions, LayoutOptions, total=False):
    """The options of `model.infer`. Its layout options apply only to outputs."""

    out: Mapping[str, Any]
    """Arrays in leases, for outputs to be written to."""


REQUEST_KEYS = RequestOptions.__optional_keys__
LAYOUT_KEYS = LayoutOptions.__optional_keys__
INFER_KEYS = InferOptions.__optional_keys__

_GPU_KINDS = {"cuda": pb.MEMORY_KIND_CUDA, "auto": pb.MEMORY_KIND_AUTO}


def check_keys(options: Mapping[str, object], allowed: frozenset[str]) -> None:
    if unexpected := options.keys() - allowed:
        known = ", ".join(sorted(allowed | {"timeout"}))
        raise TypeError(f"unexpected keyword argument {min(unexpected)!r}. There are: {known}.")


def names_outputs(options: Mapping[str, object]) -> bool:
    """Whether a plain request with these options lists its outputs."""
    return not REQUEST_KEYS.issuperset(options)


def whole_number(name: str, value: Any, least: int, bits: int = 62) -> int:
    try:
        if least <= (number := operator.index(value)) < 1 << bits:
            return number
    except TypeError:
        pass
    raise invalid(f"{name} must be a whole number from {least} to 2**{bits}-1, not {value!r}")


def encode_options(options: RequestOptions) -> bytes:
    """These options as an InferRequest. Serialised messages merge when they are joined."""
    if REQUEST_KEYS.isdisjoint(options):
        return b""
    request = pb.InferRequest(priority=whole_number("priority", options.get("priority", 0), 0))
    request.split = bool(options.get("split"))
    for name in ("id", "traceparent", "tracestate"):
        try:
            setattr(request, name, options.get(name) or "")
        except (TypeError, ValueError):
            raise invalid(f"{name} must be text, not {options.get(name)!r}") from None
    if (queue_timeout := options.get("queue_timeout")) is not None:
        request.queue_timeout_us = max(int(seconds(queue_timeout, "queue_timeout") * 1e6), 1)
    for name, value in (options.get("parameters") or {}).items():
        try:
            request.parameters[name].CopyFrom(_parameter(value))
        except (TypeError, ValueError):
            kinds = "a bool, a 64-bit int, a float or a str"
            raise invalid(f"parameter {name!r} must be {kinds}, not {value!r}") from None
    for name, text in _by_name("headers", options.get("headers")).items():
        if not (isinstance(name, str) and isinstance(text, str) and (name + text).isascii()):
            raise invalid(f"header {name!r} and its value {text!r} must be ASCII text")
        request.headers[name] = text
    return request.SerializeToString()


def wait_limit_of(timeout: float | None, wait: float | None) -> WaitLimit:
    return WaitLimit(deadline_after(timeout), deadline_after(wait or None, "wait"))


def placement_of(memory: str, device: int | str | None) -> Placement:
    """Ordinals differ between processes, so the daemon is told the UUID."""
    if memory == "host":
        if device is not None:
            raise invalid(f"device={device!r} needs memory='cuda' or memory='auto'")
        return HOST
    if memory not in _GPU_KINDS:
        raise invalid(f"memory must be 'host', 'cuda' or 'auto', not {memory!r}")
    try:
        return _GPU_KINDS[memory], _cuda.find_device(0 if device is None else device).uuid
    except Error:
        if memory == "cuda":
            raise
    # The daemon decides, so that its status can say why this lease is in host memory.
    named = isinstance(device, str) and device.startswith(("GPU-", "MIG-"))
    return pb.MEMORY_KIND_AUTO, str(device) if named else ""


class LayoutChoice:
    """Layout options, checked against a model."""

    def __init__(self, info: ModelInfo, options: LayoutOptions, *, with_inputs: bool) -> None:
        out = _by_name("out", options.get("out"))
        self._info = info
        self._with_inputs = with_inputs
        self._shapes = _by_name("shapes", options.get("shapes"))
        self._byte_sizes = _by_name("byte_sizes", options.get("byte_sizes"))
        self._inline = _names(options.get("inline"))
        self._memory = options.get("memory") or "host"
        self._device = options.get("device")
        self.classification = {
            name: whole_number(f"classification[{name!r}]", count, 1, bits=31)
            for name, count in _by_name("classification", options.get("classification")).items()
        }

        self.outputs = _names(options.get("outputs"))
        if self.outputs:
            self.outputs = _names([*self.outputs, *self.classification, *out])

        self._named = {*self._shapes, *self._byte_sizes, *self._inline}
        for choice in (self._memory, self._device):
            self._named.update(choice if isinstance(choice, Mapping) else ())
        self._check("output", [*self.outputs, *self.classification, *out], info.outputs)
        if with_inputs:
            self._check("tensor", self._named, [*info.inputs, *info.outputs])
        else:
            self._check("output", self._named, info.outputs)

    def input_bounds(self) -> list[Bound]:
        return [
            self._bound(name, is_output=False, sized=True)
            for name, spec in self._info.inputs.items()
            if name in self._named or not spec.optional
        ]

    def output_bounds(self) -> list[Bound]:
        bounds: list[Bound] = []
        for name in self.outputs or self._info.outputs:
            if name in self.classification:
                bounds.append((name, True, (), 0, None))
            else:
                # If an input has the same name, the size applies to the input.
                sized = not (self._with_inputs and name in self._info.inputs)
                bounds.append(self._bound(name, is_output=True, sized=sized))
        return bounds

    def _bound(self, name: str, *, is_output: bool, sized: bool) -> Bound:
        shape = as_shape(name, self._shapes.get(name, ())) if sized else ()
        byte_size = self._byte_sizes.get(name, 0) if sized else 0
        byte_size = whole_number(f"byte_sizes[{name!r}]", byte_size, 0)
        placement = None if name in self._inline else self._placement(name)
        spec = (self._info.outputs if is_output else self._info.inputs)[name]
        if placement and spec.is_shape_tensor:
            placement = HOST  # TensorRT takes it nowhere else.
        return name, is_output, shape, byte_size, placement

    def _placement(self, name: str) -> Placement:
        device = self._device.get(name) if isinstance(self._device, Mapping) else self._device
        if not isinstance(self._memory, Mapping):
            return placement_of(self._memory, device)
        memory = self._memory.get(name, "host")
        return HOST if memory == "host" else placement_of(memory, device)

    def _check(self, kind: str, names: Iterable[str], known: Collection[str]) -> None:
        for name in names:
            if name not in known:
                raise unknown_tensor(self._info.name, kind, name, known)


def _by_name(option: str, value: object) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise invalid(f"{option} must be a dict by name, not {value!r}")
    return value or {}


def _names(names: Iterable[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names or ()))


def _parameter(value: object) -> pb.Parameter:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool):
        return pb.Parameter(bool_value=value)
    if isinstance(value, int):
        return pb.Parameter(int_value=value)
    if isinstance(value, float):
        return pb.Parameter(double_value=value)
    if isinstance(value, str):
        return pb.Parameter(string_value=value)
    raise TypeError
