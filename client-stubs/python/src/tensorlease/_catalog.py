"""What the daemon has said about models and their layouts, kept so as not to ask each time."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensorlease._datatypes import TYPE_NAMES, DType, Shape, dtype_of
from tensorlease._errors import Error, Reason, failure
from tensorlease._region import Placement
from tensorlease._session import Session
from tensorlease._waiting import Deadline, micros_left
from tensorlease.v1 import tensorlease_pb2 as pb

_MOST_PLANS = 1024


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model."""

    name: str
    datatype: str
    """Triton's name for the type, such as "FP32"."""
    dtype: DType
    shape: Shape
    """With the batch dimension. Open dimensions are -1."""
    optional: bool
    is_shape_tensor: bool


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """A loaded model."""

    name: str
    versions: tuple[str, ...]
    platform: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    max_batch_size: int
    """0 if the model does not batch."""
    decoupled: bool
    stateful: bool
    revision: int
    """Changes when the tensors, the batch size or the two flags do."""


class ModelName(NamedTuple):
    name: str
    version: str


Bound = tuple[str, bool, Shape, int, Placement | None]
"""A TensorBound: name, is_output, shape, byte size, and placement, or None for inline."""


class Room(NamedTuple):
    """Where a layout puts a tensor."""

    part: int
    offset: int
    byte_size: int


class Plan:
    """A layout that is not yet in any lease."""

    def __init__(self, layout: pb.Layout) -> None:
        self.parts: list[tuple[Placement, int]] = [
            ((part.placement.memory or pb.MEMORY_KIND_HOST, part.placement.device), part.byte_size)
            for part in layout.parts
        ]
        self.shapes = {tensor.name: tuple(tensor.shape) for tensor in layout.inputs}
        self.inputs = _rooms(layout.inputs)
        self.outputs = _rooms(layout.outputs)
        self.ends_of_inputs = [0] * len(self.parts)
        """For each part, the offset from which it has no inputs."""
        for part, offset, byte_size in self.inputs.values():
            self.ends_of_inputs[part] = max(self.ends_of_inputs[part], offset + byte_size)
        self.output_names = [tensor.name for tensor in layout.outputs]
        self.encoded: tuple[object, bytes] | None = None
        """The leases and shapes that `model.infer` last used this with, and the request it made."""


class Catalog:
    def __init__(self) -> None:
        self._infos: dict[ModelName, ModelInfo] = {}
        self._described_at: dict[ModelName, float] = {}
        self._plans: dict[object, Plan] = {}

    def info(self, session: Session, model: ModelName, deadline: Deadline) -> ModelInfo:
        return self._infos.get(model) or self.describe(session, model, deadline)[0]

    def describe(
        self, session: Session, model: ModelName, deadline: Deadline
    ) -> tuple[ModelInfo, str]:
        """Asks the daemon, and returns the model and its configuration."""
        request = pb.DescribeModelRequest(
            model=model.name, version=model.version, timeout_us=micros_left(deadline)
        )
        response = session.call("DescribeModel", request, pb.DescribeModelResponse, deadline)
        info = self._infos[model] = _model_info(response.model)
        self._described_at[model] = time.monotonic()
        return info, response.config_json

    def expire(self, model: ModelName, seconds: float) -> None:
        """Forgets a model's description if it is older than this."""
        if time.monotonic() - self._described_at.get(model, 0.0) > seconds:
            self._infos.pop(model, None)

    def forget(self) -> None:
        """Some model has changed. Plans go by revision, so the stale ones are never found again."""
        self._infos.clear()

    def plan(
        self,
        session: Session,
        model: ModelName,
        revision: int,
        spec: tuple[tuple[Bound, ...], tuple[str, ...]],
        deadline: Deadline,
    ) -> Plan:
        """The layout for some bounds and a choice of outputs."""
        key = (model, revision, spec)
        if plan := self._plans.get(key):
            return plan
        wanted = pb.LayoutSpec(
            model=model.name, version=model.version, tensors=map(_bound, spec[0]), outputs=spec[1]
        )
        request = pb.PlanLayoutRequest(layout=wanted, timeout_us=micros_left(deadline))
        layout = session.call("PlanLayout", request, pb.PlanLayoutResponse, deadline).layout
        if layout.model_revision != revision:
            raise failure(Reason.MODEL_CHANGED, f"model {model.name!r} has just been reloaded")
        if len(self._plans) >= _MOST_PLANS:
            self._plans = dict(list(self._plans.copy().items())[_MOST_PLANS // 2 :])
        plan = self._plans[key] = Plan(layout)
        return plan


def unknown_tensor(model: str, kind: str, name: object, known: Iterable[str]) -> Error:
    listed = ", ".join(map(repr, known)) or "none"
    message = f"model {model!r} has no {kind} {name!r}. It has: {listed}."
    return failure(Reason.TENSOR_UNKNOWN, message, tensor=str(name))


def _bound(bound: Bound) -> pb.TensorBound:
    name, is_output, shape, byte_size, placement = bound
    return pb.TensorBound(
        name=name,
        is_output=is_output,
        shape=shape,
        byte_size=byte_size,
        send_inline=placement is None,
        placement=pb.Placement(memory=placement[0], device=placement[1]) if placement else None,
    )


def _rooms(tensors: Iterable[pb.LayoutTensor]) -> dict[str, Room]:
    return {
        tensor.name: Room(tensor.part, tensor.slice.offset, tensor.slice.byte_size)
        for tensor in tensors
        if tensor.HasField("slice")
    }


def _model_info(model: pb.ModelInfo) -> ModelInfo:
    return ModelInfo(
        name=model.name,
        versions=tuple(model.versions),
        platform=model.platform,
        inputs={spec.name: _tensor_spec(spec) for spec in model.inputs},
        outputs={spec.name: _tensor_spec(spec) for spec in model.outputs},
        max_batch_size=model.max_batch_size,
        decoupled=model.decoupled,
        stateful=model.stateful,
        revision=model.revision,
    )


def _tensor_spec(spec: pb.TensorSpec) -> TensorSpec:
    datatype = TYPE_NAMES[spec.datatype]
    return TensorSpec(
        name=spec.name,
        datatype=datatype,
        dtype=dtype_of(datatype),
        shape=tuple(spec.shape),
        optional=spec.optional,
        is_shape_tensor=spec.is_shape_tensor,
    )
