"""The daemon's description of a model, and the client's cache of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from tensorlease._datatypes import TYPE_NAMES, DType, Shape, dtype_of
from tensorlease._errors import Error, Reason, failure
from tensorlease.v1 import tensorlease_pb2 as pb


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
    """Changes when the tensors, `max_batch_size`, `decoupled` or `stateful` change."""


class ModelName(NamedTuple):
    name: str
    version: str


class ModelMemo:
    """What a client has cached about one model. It is thread-safe."""

    def __init__(self) -> None:
        self.info: ModelInfo | None = None
        self.described_at = 0.0
        self.revision = 0
        """The revision of the latest description, or 0 if the model has changed since."""
        self.conversions: set[tuple[str, str]] = set()
        """The inputs, and their arrays' types, that have had to be converted."""
        self.output_room = 0
        """The bytes that recent responses needed for their outputs."""
        self.plans: dict[Hashable, Any] = {}
        """The `LeasePlan`s of its leases."""


def unknown_tensor(model: str, kind: str, name: object, known: Iterable[str]) -> Error:
    listed = ", ".join(map(repr, known)) or "none"
    message = f"model {model!r} has no {kind} {name!r}. It has: {listed}."
    return failure(Reason.TENSOR_UNKNOWN, message, tensor=str(name))


def model_info(model: pb.ModelInfo) -> ModelInfo:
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
