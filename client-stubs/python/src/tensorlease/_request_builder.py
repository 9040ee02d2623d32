"""Builds the request for `model.infer`, `submit` and `stream` from the caller's arrays.

An input that is already in a lease is used in place. The others go inline if their total size is
small, and are otherwise copied to a cached lease. That lease also has room for outputs as large as
the model's recent ones, and the daemon lays them out in it. If that lease is refused, they all go
inline.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from tensorlease import _cuda
from tensorlease._datatypes import STRINGS, Shape, byte_size_of
from tensorlease._deadline import Deadline
from tensorlease._device_array import DeviceArray, overlap
from tensorlease._errors import mismatch
from tensorlease._lease_cache import WaitLimit
from tensorlease._model_handle import ModelHandle
from tensorlease._model_info import ModelInfo, TensorSpec
from tensorlease._options import (
    INFER_KEYS,
    InferOptions,
    LayoutChoice,
    check_keys,
    encode_options,
    names_outputs,
)
from tensorlease._region import HOST, Hold, Placement
from tensorlease._request import Request
from tensorlease._result import Decoder
from tensorlease._tensors import (
    Input,
    Slice,
    check_is_mapping,
    encode_input,
    encode_output,
    encode_output_room,
)
from tensorlease.v1 import tensorlease_pb2 as pb

T = TypeVar("T")

INLINE_BYTES = 4096
"""About where a cached lease becomes faster than bytes in the request or the reply."""

_MOST_INLINE_BYTES = 63 << 20
"""The daemon takes requests of up to 64 MiB."""
_ALIGNMENT = 64
_GPU_ALIGNMENT = 256

_Place = tuple[Placement, int, int]
"""In which of the request's own leases a tensor lies, at what offset, and in how many bytes."""


class RequestBuilder:
    """Builds a request in three steps, so that asyncio needs a thread only for those that wait.

    The constructor waits only for inputs on a GPU. `fill` waits for leases and GPUs, unless
    `take_idle_memory` returned True. `finish` waits for the leases in `out=` to settle.
    """

    def __init__(
        self,
        model: ModelHandle,
        info: ModelInfo,
        inputs: Mapping[str, Any],
        options: InferOptions,
        *,
        streamed: bool = False,
    ) -> None:
        self.session = model.client.session()
        self.written: tuple[Hold, ...] = ()
        """The caller's leases that outputs go to."""
        self._model = model
        self._encoded = model.encoded
        self._borrowed: tuple[Hold, ...] = ()
        self._sizes: dict[Placement, int] = {}
        self._own: dict[Placement, Hold] = {}
        self._packed: list[tuple[Input, _Place]] = []
        self._outputs: list[tuple[str, _Place | None, Slice | None, int]] = []
        self._streamed = streamed
        self._room = 0 if streamed else model.memo.output_room
        self._cuda_stream = _cuda.LEGACY_STREAM
        if options:
            self._encoded += encode_options(options)
            self._cuda_stream = _cuda.stream_handle(options.get("cuda_stream"))
        tensors = [Input(info, name, value, self._cuda_stream) for name, value in inputs.items()]
        if options and names_outputs(options):
            self._add_outputs(info, options, tensors, streamed=streamed)
        self._add_inputs(tensors, options.get("out"))
        if self._room > INLINE_BYTES:
            self._room_offset = self._reserve(HOST, self._room)[1]
        else:
            self._room = 0

    def take_idle_memory(self) -> bool:
        """Takes cached leases, and returns whether `fill` can now run without waiting."""
        uses_gpu = any(hold.region.gpu for hold in self.written)
        if uses_gpu or any(where != HOST for where in self._sizes):
            return False
        if self._sizes:
            hold = self.session.scratch.take_idle(HOST, self._sizes[HOST])
            if hold is None:
                return False
            self._own[HOST] = hold
        return True

    def must_fit(self) -> bool:
        """Whether the inputs are too large to go inline, so that `fill` may wait for a model."""
        return sum(tensor.byte_size for tensor, _ in self._packed) > _MOST_INLINE_BYTES

    def fill(self, deadline: Deadline) -> None:
        """Takes the request's own leases, and copies the inputs there."""
        for where in self._sizes:
            if where not in self._own and (hold := self._take(where, deadline)):
                self._own[where] = hold
        if self._streamed and HOST in self._own:
            self._own[HOST].region.serves_request = False  # Its reader may be the one who waits.
        for tensor, (where, offset, _) in self._packed:
            if where in self._own:
                self._own[where].region.write(offset, tensor.data, tensor.dtype)
            elif where != HOST:
                tensor.detach()
        if self.written:
            _cuda.wait_for_stream([hold.region.gpu for hold in self.written], self._cuda_stream)

    def finish(self, deadline: Deadline) -> Request:
        encoded, own, session = self._encoded, self._own, self.session
        if self._borrowed:
            session.settle(self.written, deadline, abandoned_only=True)
            for hold in self._borrowed:
                hold.region.note_thread()
        for tensor, (where, offset, size) in self._packed:
            if where not in own:
                encoded += tensor.encode_inline()
                continue
            room = own[where].region.id, offset, size
            encoded += encode_input(tensor.spec.name, tensor.spec.datatype, tensor.shape, room)
        for name, place, out, classes in self._outputs:
            where_to = (
                (own[place[0]].region.id, place[1], place[2]) if place and place[0] in own else out
            )
            encoded += encode_output(name, where_to, classes)
        if self._room:
            region, offset = own[HOST].region, self._room_offset
            encoded += encode_output_room((region.id, offset, region.byte_size - offset))
        holds = (*own.values(), *self._borrowed)
        decoder = Decoder(session.cache, holds, self._borrowed, self._model.memo)
        return Request(self._model, session, encoded, holds, decoder)

    def _add_inputs(self, tensors: list[Input], out: Mapping[str, Any] | None) -> None:
        on_host, total = [], 0
        for tensor in tensors:
            is_overwritten = out and any(overlap(tensor.data, each) for each in out.values())
            if not is_overwritten and (borrowed := tensor.borrow(self.session.cache)):
                self._borrowed += (borrowed[0],)
                self._encoded += borrowed[1]
            elif isinstance(tensor.data, DeviceArray) and tensor.byte_size:
                gpu = pb.MEMORY_KIND_CUDA, tensor.data.device
                self._packed.append((tensor, self._reserve(gpu, tensor.byte_size)))
            else:
                on_host.append(tensor)
                total += tensor.byte_size
        for tensor in on_host:
            if total > INLINE_BYTES and tensor.byte_size:
                self._packed.append((tensor, self._reserve(HOST, tensor.byte_size)))
            else:
                self._encoded += tensor.encode_inline()

    def _add_outputs(
        self, info: ModelInfo, options: InferOptions, inputs: list[Input], *, streamed: bool
    ) -> None:
        choice, needs_room = LayoutChoice(info, options, with_inputs=False), False
        out = options.get("out") or {}
        for name, _, shape, byte_size, where in choice.output_bounds():
            spec, place = info.outputs[name], None
            if name in out:
                self._outputs.append((name, None, self._borrow_for(spec, out[name]), 0))
                continue
            if where is not None and not streamed:
                if where != HOST and not shape:
                    shape = _declared_shape(info, spec, inputs)
                if shape and spec.dtype is not STRINGS:
                    byte_size = max(byte_size, byte_size_of(shape, spec.dtype))
                place = self._reserve(where, byte_size) if byte_size else None
                needs_room |= place is None
            self._outputs.append((name, place, None, choice.classification.get(name, 0)))
        if not needs_room:
            self._room = 0

    def _borrow_for(self, output: TensorSpec, array: Any) -> Slice:
        name, dtype = output.name, output.dtype
        is_array = isinstance(array, np.ndarray | DeviceArray)
        if not is_array or (found := self.session.cache.locate(array)) is None:
            raise mismatch(name, "in out= must be a contiguous array in a lease of this client")
        if dtype is not STRINGS and array.dtype != dtype:
            raise mismatch(name, f"is {dtype}, but its array in out= is {array.dtype}")
        hold, offset = found
        self.written += (hold,)
        self._borrowed += (hold,)
        return hold.region.id, offset, array.nbytes

    def _reserve(self, where: Placement, byte_size: int) -> _Place:
        end = self._sizes.get(where, 0)
        offset = end + -end % (_ALIGNMENT if where == HOST else _GPU_ALIGNMENT)
        self._sizes[where] = offset + byte_size
        return where, offset, byte_size

    def _take(self, where: Placement, deadline: Deadline) -> Hold | None:
        """Returns None if the tensors that were to lie there go inline."""
        scratch, size, must_fit = self.session.scratch, self._sizes[where], self.must_fit()
        if where != HOST:
            if must_fit or any(place and place[0] == where for _, place, _, _ in self._outputs):
                return self.session.cache.take(where, size, WaitLimit(deadline), for_caller=False)
            return scratch.take_if_free(where, size, deadline)
        if self._room:
            if hold := scratch.take_if_free(HOST, size, deadline):
                return hold
            self._room, size = 0, self._room_offset
        if size and must_fit:
            return scratch.take_in_turn(size, deadline)
        return scratch.take_if_free(HOST, size, deadline) if size else None


def known_info_for(
    model: ModelHandle, inputs: Mapping[str, Any], options: InferOptions
) -> ModelInfo | None:
    """Validates the caller's arguments, and finds a description of the model that suits them."""
    check_is_mapping(inputs)
    if not options:
        return model.known_info(inputs, must_be_recent=False)
    check_keys(options, INFER_KEYS)
    return model.known_info(inputs, must_be_recent=names_outputs(options))


def send_arrays(
    model: ModelHandle,
    inputs: Mapping[str, Any],
    options: InferOptions,
    deadline: Deadline,
    send: Callable[[Request, Deadline], T],
    *,
    streamed: bool = False,
) -> T:
    """Builds a request on this thread, and hands it to `send`."""

    def attempt(info: ModelInfo) -> T:
        builder = RequestBuilder(model, info, inputs, options, streamed=streamed)
        try:
            builder.fill(deadline)
            return send(builder.finish(deadline), deadline)
        finally:
            del builder  # As in `Request.run`.

    return model.with_info(attempt, known_info_for(model, inputs, options), deadline)


def _declared_shape(info: ModelInfo, output: TensorSpec, inputs: list[Input]) -> Shape:
    """An output's shape, or none if the model leaves more than the batch size open."""
    shape = output.shape
    if info.max_batch_size:
        batched = [each for each in inputs if not each.spec.is_shape_tensor]
        shape = batched[0].shape[:1] + shape[1:] if batched else shape
    return () if -1 in shape else shape
