"""Arrays in, arrays out: how `model.infer` and its kin turn a caller's values into a request.

An input that lies in a lease already is named where it is, a tiny one goes inline, and the rest
are copied into a pooled lease, by a layout that the daemon works out once for each size class.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from tensorlease import _cuda
from tensorlease._catalog import Bound, ModelInfo, ModelName, Plan
from tensorlease._datatypes import STRINGS
from tensorlease._device_array import DeviceArray, overlap
from tensorlease._errors import Error, Outcome, Reason, from_wire, mismatch
from tensorlease._future import Future
from tensorlease._link import Link
from tensorlease._options import REQUEST_KEYS, InferOptions, Wishes
from tensorlease._pool import SMALLEST_ROOMY_CLASS, size_class
from tensorlease._recipe import Recipe, signature_of, take_parts
from tensorlease._region import HOST, Hold, Placement
from tensorlease._request import Request
from tensorlease._result import Decoder
from tensorlease._session import Session
from tensorlease._tensors import (
    Input,
    check_is_mapping,
    encode_input,
    encode_model,
    encode_outputs,
    slice_of,
)
from tensorlease._waiting import Deadline, micros_left
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

T = TypeVar("T")

_MOST_INLINE_BYTES = 512
"""About where a pooled lease becomes faster than bytes in the request."""
_MOST_RECIPES = 256
_CURED_BY_RETRY = (Reason.MODEL_CHANGED, Reason.LEASE_LOST)
_CURED_BY_NEWS = (Reason.TENSOR_UNKNOWN, Reason.TENSOR_MISMATCH)


class Target:
    """A model, as one client addresses it."""

    def __init__(self, link: Link, model: ModelName) -> None:
        self.link = link
        self.model = model
        self._recipes: dict[Hashable, Recipe] = {}

    def info(self, deadline: Deadline) -> ModelInfo:
        session = self.link.session(deadline)
        if session.lane.away_since is not None:
            # Waits for the next daemon before memory is taken from a session that may be gone.
            return self.describe(deadline)[0]
        return self.link.catalog.info(session, self.model, deadline)

    def watch_daemon(self, deadline: Deadline) -> Future[None] | None:
        """If the daemon is away, the wait that `info` would make, as a future."""
        lane = self.link.session(deadline).lane
        if lane.away_since is None:
            return None
        back: Future[None] = Future()

        def answered(frame: Frame) -> None:
            back.resolve(from_wire(frame.error) if frame.HasField("error") else None)

        request = pb.DescribeModelRequest(
            model=self.model.name, version=self.model.version, timeout_us=micros_left(deadline)
        )
        lane.start("DescribeModel", request.SerializeToString(), answered, deadline=deadline)
        return back

    def describe(self, deadline: Deadline) -> tuple[ModelInfo, str]:
        session = self.link.session(deadline)
        return self.link.catalog.describe(session, self.model, deadline)

    def with_fresh_info(self, attempt: Callable[[ModelInfo], T], deadline: Deadline) -> T:
        """Makes an attempt, and a second if the first failed for what we had remembered."""
        info = self.info(deadline)
        try:
            return attempt(info)
        except Error as error:
            if (fresh := self.info_for_retry(error, info, deadline)) is None:
                raise
        return attempt(fresh)

    def info_for_retry(self, error: Error, used: ModelInfo, deadline: Deadline) -> ModelInfo | None:
        if error.outcome != Outcome.NOT_RUN or error.reason not in _CURED_BY_RETRY + _CURED_BY_NEWS:
            return None
        fresh = self.describe(deadline)[0]
        return fresh if error.reason in _CURED_BY_RETRY or fresh.revision != used.revision else None

    def stage(
        self,
        info: ModelInfo,
        inputs: Mapping[str, Any],
        options: InferOptions,
        deadline: Deadline,
        *,
        streamed: bool = False,
    ) -> Request:
        chooses_outputs = streamed or not REQUEST_KEYS.issuperset(options)
        signature = None if chooses_outputs or "cuda_stream" in options else signature_of(inputs)
        recipe = self._recipes.get(signature)
        if recipe is None or recipe.info is not info:
            staging = _Staging(self.link, self.link.session(), self.model, info)
            staging.add_inputs(inputs, options)
            if chooses_outputs:
                staging.choose_outputs(options, deadline, streamed=streamed)
            if signature is None or (recipe := staging.recipe(deadline)) is None:
                return staging.request(deadline)
            if len(self._recipes) >= _MOST_RECIPES:
                self._recipes.clear()
            self._recipes[signature] = recipe
        return recipe.follow(self.link, inputs, deadline)


class _Staging:
    def __init__(self, link: Link, session: Session, model: ModelName, info: ModelInfo) -> None:
        self._link = link
        self._session = session
        self._model = model
        self._info = info
        self._bounds: list[Bound] = []
        self._inputs: list[Input] = []
        self._is_verbatim = True
        self._to_copy: list[Input] = []
        self._encoded_inputs: list[bytes] = []
        self._borrowed: list[Hold] = []
        self._outputs: tuple[str, ...] = ()
        self._classification: Mapping[str, int] = {}
        self._out: dict[str, pb.Slice] = {}
        self._is_bounded = False

    def add_inputs(self, inputs: Mapping[str, Any], options: InferOptions) -> None:
        check_is_mapping(inputs)
        cuda_stream, out = _cuda.stream_handle(options.get("cuda_stream")), options.get("out")
        written = out.values() if isinstance(out, Mapping) else ()
        for name, value in inputs.items():
            tensor = Input(self._info, name, value, cuda_stream)
            self._is_verbatim &= tensor.data is value and value.dtype == tensor.spec.dtype
            self._add_input(
                tensor, may_borrow=not any(overlap(tensor.data, each) for each in written)
            )
        if len(inputs) < len(self._info.inputs):
            for name, spec in self._info.inputs.items():
                if name not in inputs and not spec.optional:
                    raise mismatch(name, f"is missing: model {self._info.name!r} requires it")

    def choose_outputs(self, options: InferOptions, deadline: Deadline, *, streamed: bool) -> None:
        wishes = Wishes(self._info, options, with_inputs=False)
        out = options.get("out") or {}
        for name, array in out.items():
            self._add_out(name, array, deadline)
        self._bounds += wishes.output_bounds(self._info.outputs if streamed else out)
        self._is_bounded = bool(options.get("shapes") or options.get("byte_sizes"))
        self._outputs = wishes.outputs
        self._classification = wishes.classification

    def request(self, deadline: Deadline) -> Request:
        session, pool = self._session, self._session.pool
        plan = self._plan(deadline)
        own = take_parts(pool, plan, deadline) if self._needs_lease(plan) else []
        for tensor in self._to_copy:
            part, offset, _ = plan.inputs[tensor.spec.name]
            own[part].region.write(offset, tensor.data, tensor.dtype)
        encoded = self._encode_layout(plan, own) + b"".join(self._encoded_inputs)
        borrowed = tuple(self._borrowed)
        holds = (*own, *borrowed)
        return Request(self._link, session, encoded, holds, Decoder(pool, holds, borrowed))

    def recipe(self, deadline: Deadline) -> Recipe | None:
        """None if an input had to be converted, since whether that works depends on its values."""
        if not self._is_verbatim:
            return None
        plan = self._plan(deadline)
        return Recipe(
            self._model, self._info, plan, self._inputs, needs_lease=self._needs_lease(plan)
        )

    def _plan(self, deadline: Deadline) -> Plan:
        spec, revision = (tuple(self._bounds), self._outputs), self._info.revision
        return self._link.catalog.plan(self._session, self._model, revision, spec, deadline)

    def _needs_lease(self, plan: Plan) -> bool:
        return bool(self._to_copy or (self._is_bounded and plan.outputs) or _is_worth_a_lease(plan))

    def _add_input(self, tensor: Input, *, may_borrow: bool) -> None:
        self._inputs.append(tensor)
        placement = None
        if may_borrow and (borrowed := tensor.borrow(self._session.pool)):
            self._borrowed.append(borrowed[0])
            self._encoded_inputs.append(borrowed[1])
        elif isinstance(tensor.data, DeviceArray) and tensor.byte_size:
            placement = pb.MEMORY_KIND_CUDA, tensor.data.device
        elif tensor.byte_size <= _MOST_INLINE_BYTES:
            self._encoded_inputs.append(tensor.encode_inline())
        else:
            placement = HOST
        if placement is not None:
            self._to_copy.append(tensor)
        self._bounds.append(self._bound(tensor, placement))

    def _bound(self, tensor: Input, placement: Placement | None) -> Bound:
        """Goes by batch size and size class, so that shapes that vary share a few layouts."""
        spec, shape = tensor.spec, tensor.shape
        batch = 1 if self._info.max_batch_size and not spec.is_shape_tensor else 0
        if shape[batch:] == spec.shape[batch:] and spec.dtype is not STRINGS:
            return spec.name, False, shape, 0, placement
        smallest = shape[:batch] + tuple(map(abs, spec.shape[batch:]))
        room = (
            size_class(max(tensor.byte_size, SMALLEST_ROOMY_CLASS), roomy=False) if placement else 0
        )
        return spec.name, False, smallest, room, placement

    def _add_out(self, name: str, array: Any, deadline: Deadline) -> None:
        is_array = isinstance(array, np.ndarray | DeviceArray)
        if not is_array or (found := self._session.pool.locate(array)) is None:
            raise mismatch(name, "in out= must be a contiguous array in a lease of this client")
        dtype = self._info.outputs[name].dtype
        if dtype is not STRINGS and array.dtype != dtype:
            raise mismatch(name, f"is {dtype}, but its array in out= is {array.dtype}")
        hold, offset = found
        self._session.settle([hold], deadline, abandoned_only=True)
        self._borrowed.append(hold)
        self._out[name] = pb.Slice(lease_id=hold.region.id, offset=offset, byte_size=array.nbytes)

    def _encode_layout(self, plan: Plan, own: list[Hold]) -> bytes:
        use = [hold.region.id for hold in own], [tensor.shape for tensor in self._to_copy]
        is_plain = not (self._classification or self._out)
        if is_plain and (last := plan.encoded) is not None and last[0] == use:
            return last[1]
        encoded = encode_model(self._model, self._info)
        encoded += encode_outputs(plan, own, self._classification, self._out)
        for tensor in self._to_copy:
            room = slice_of(plan.inputs[tensor.spec.name], own)
            encoded += encode_input(tensor.spec, tensor.shape, room)
        if is_plain:
            plan.encoded = use, encoded
        return encoded


def _is_worth_a_lease(plan: Plan) -> bool:
    return any(size > _MOST_INLINE_BYTES or where != HOST for where, size in plan.parts)


def for_changed_model(
    request: Request, options: InferOptions, error: Error | None
) -> Request | None:
    """After MODEL_CHANGED, the same inputs with no layout. This needs no call and no caller."""
    if error is None or error.reason != Reason.MODEL_CHANGED or error.outcome != Outcome.NOT_RUN:
        return None
    message = pb.InferRequest.FromString(request.encoded)
    message.model_revision = 0
    if not any(options.get(choice) for choice in ("outputs", "classification", "out")):
        message.ClearField("outputs")
    for output in message.outputs:
        if output.name not in (options.get("out") or {}):
            output.ClearField("slice")
    encoded = message.SerializeToString()
    return Request(request.link, request.session, encoded, request.holds, request.decoder)
