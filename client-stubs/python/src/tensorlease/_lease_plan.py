"""The layout of a model's lease. The daemon computes it, and the client caches it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorlease._deadline import Deadline
from tensorlease._errors import Error, Reason, failure
from tensorlease._lease_cache import WaitLimit
from tensorlease._model_handle import ModelHandle
from tensorlease._model_info import ModelInfo
from tensorlease._options import LAYOUT_KEYS, Bound, LayoutChoice, LayoutOptions, check_keys
from tensorlease._region import HOST, Hold, Placement
from tensorlease._session import Session
from tensorlease._tensors import Slice, encode_output
from tensorlease.v1 import tensorlease_pb2 as pb

_MOST_PLANS = 1024
"""For each model."""


class Room(NamedTuple):
    """Where a layout puts a tensor."""

    part: int
    offset: int
    byte_size: int

    def slice_in(self, holds: Sequence[Hold]) -> Slice:
        return holds[self.part].region.id, self.offset, self.byte_size


class PlanKey(NamedTuple):
    """Everything that a plan depends on."""

    revision: int
    bounds: tuple[Bound, ...]
    outputs: tuple[str, ...]
    classification: tuple[tuple[str, int], ...]
    split: bool

    @staticmethod
    def of(info: ModelInfo, options: LayoutOptions) -> PlanKey:
        choice = LayoutChoice(info, options, with_inputs=True)
        return PlanKey(
            info.revision,
            (*choice.input_bounds(), *choice.output_bounds()),
            choice.outputs,
            tuple(choice.classification.items()),
            bool(options.get("split")),
        )


class LeasePlan:
    """Where each tensor lies, in memory that has yet to be leased."""

    def __init__(self, info: ModelInfo, key: PlanKey, layout: pb.Layout) -> None:
        self.info = info
        self.split = key.split
        self.shapes = {tensor.name: tuple(tensor.shape) for tensor in layout.inputs}
        self.inputs = _rooms(layout.inputs)
        self.ends_of_inputs = [0] * len(layout.parts)
        """For each part, the offset from which it has no inputs."""
        for part, offset, byte_size in self.inputs.values():
            self.ends_of_inputs[part] = max(self.ends_of_inputs[part], offset + byte_size)
        self.parts = [(_placement(part), max(part.byte_size, 1)) for part in layout.parts]
        rooms, classes = _rooms(layout.outputs), dict(key.classification)
        self._outputs = [
            (tensor.name, rooms.get(tensor.name), classes.get(tensor.name, 0))
            for tensor in layout.outputs
        ]
        self._encoded = pb.InferRequest(
            model_revision=info.revision, split=key.split
        ).SerializeToString()

    @staticmethod
    def create(model: ModelHandle, info: ModelInfo, key: PlanKey, deadline: Deadline) -> LeasePlan:
        name, version = model.name
        wanted = pb.LayoutSpec(
            model=name,
            version=version,
            tensors=map(_tensor_bound, key.bounds),
            outputs=key.outputs,
            split=key.split,
        )
        request = pb.PlanLayoutRequest(layout=wanted, timeout_us=deadline.micros_left())
        session = model.client.session(deadline)
        layout = session.call("PlanLayout", request, pb.PlanLayoutResponse, deadline).layout
        if layout.model_revision != info.revision:
            raise failure(Reason.MODEL_CHANGED, f"model {name!r} has just been reloaded")
        if len(model.memo.plans) >= _MOST_PLANS:
            model.memo.plans.clear()
        plan = model.memo.plans[key] = LeasePlan(info, key, layout)
        return plan

    def encode(self, holds: Sequence[Hold]) -> bytes:
        """What a request says about this layout, apart from its inputs."""
        return self._encoded + b"".join(
            encode_output(name, room.slice_in(holds) if room else None, classes)
            for name, room, classes in self._outputs
        )


class PlannedMemory(NamedTuple):
    session: Session
    plan: LeasePlan
    holds: tuple[Hold, ...]
    """One for each of the plan's parts."""


def take_memory(model: ModelHandle, options: LayoutOptions, limit: WaitLimit) -> PlannedMemory:
    """Leases a layout for the model as it is now, in the client's present session."""
    check_keys(options, LAYOUT_KEYS)

    def attempt(info: ModelInfo) -> PlannedMemory:
        key = PlanKey.of(info, options)
        plan = model.memo.plans.get(key) or LeasePlan.create(model, info, key, limit.deadline)
        session = model.client.session(limit.deadline)
        holds = [session.cache.take(at, size, limit, for_caller=True) for at, size in plan.parts]
        return PlannedMemory(session, plan, tuple(holds))

    return model.with_info(attempt, model.known_info({}, must_be_recent=True), limit.deadline)


def take_idle_memory(model: ModelHandle, options: LayoutOptions) -> PlannedMemory | None:
    """As `take_memory`, but only if that needs neither the daemon nor a GPU."""
    check_keys(options, LAYOUT_KEYS)
    info = model.known_info({}, must_be_recent=True)
    with contextlib.suppress(Error):  # `take_memory` raises it, unless the model has changed.
        plan = info and model.memo.plans.get(PlanKey.of(info, options))
        if plan and [where for where, _ in plan.parts] == [HOST]:
            session = model.client.session()
            if hold := session.cache.take_idle(HOST, plan.parts[0][1], for_caller=True):
                return PlannedMemory(session, plan, (hold,))
    return None


def _placement(part: pb.LayoutPart) -> Placement:
    return part.placement.memory or pb.MEMORY_KIND_HOST, part.placement.device


def _tensor_bound(bound: Bound) -> pb.TensorBound:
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
