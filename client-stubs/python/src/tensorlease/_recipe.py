"""A shortcut for `model.infer` in a loop, whose arrays have the same types and shapes each time.

All that staging checks and works out for plain arrays depends on nothing else. So it is done once,
and later calls only move the bytes.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tensorlease._catalog import ModelInfo, ModelName, Plan
from tensorlease._link import Link
from tensorlease._pool import Patience, Pool
from tensorlease._region import Hold, hold_under
from tensorlease._request import Request
from tensorlease._result import Decoder
from tensorlease._tensors import Input, encode_input, encode_model, encode_outputs, slice_of
from tensorlease._waiting import Deadline


def signature_of(inputs: Mapping[str, Any]) -> Hashable:
    """None unless all are NumPy arrays outside any lease."""
    if type(inputs) is not dict:
        return None
    signature = []
    for name, value in inputs.items():
        if type(value) is not np.ndarray or hold_under(value) is not None:
            return None
        signature.append((name, value.dtype, value.shape))
    return tuple(signature)


def take_parts(pool: Pool, plan: Plan, deadline: Deadline) -> list[Hold]:
    patience = Patience(deadline)
    return [
        pool.take(where, max(size, 1), patience, for_caller=False) for where, size in plan.parts
    ]


class Recipe:
    """It keeps neither arrays nor leases, and is safe from many threads."""

    def __init__(
        self,
        model: ModelName,
        info: ModelInfo,
        plan: Plan,
        inputs: list[Input],
        *,
        needs_lease: bool,
    ) -> None:
        self.info = info
        self._model = model
        self._plan = plan
        self._needs_lease = needs_lease
        self._copied = [(each.spec, each.shape) for each in inputs if each.spec.name in plan.inputs]
        # A tensor's bytes are the last field of its message.
        self._inline_heads = {
            each.spec.name: each.encode_inline()[: -each.byte_size or None]
            for each in inputs
            if each.spec.name not in plan.inputs
        }
        self._last_layout: tuple[object, bytes] = None, b""

    def follow(self, link: Link, inputs: Mapping[str, Any], deadline: Deadline) -> Request:
        session = link.session()
        own = tuple(take_parts(session.pool, self._plan, deadline)) if self._needs_lease else ()
        for spec, _ in self._copied:
            room = self._plan.inputs[spec.name]
            own[room.part].region.write(room.offset, inputs[spec.name], spec.dtype)
        encoded = self._encode_layout(own)
        for name, head in self._inline_heads.items():
            encoded += head + inputs[name].tobytes()
        return Request(link, session, encoded, own, Decoder(session.pool, own, ()))

    def _encode_layout(self, own: tuple[Hold, ...]) -> bytes:
        lease_ids = [hold.region.id for hold in own]
        last_ids, encoded = self._last_layout
        if lease_ids != last_ids:
            encoded = encode_model(self._model, self.info) + encode_outputs(self._plan, own, {}, {})
            for spec, shape in self._copied:
                encoded += encode_input(spec, shape, slice_of(self._plan.inputs[spec.name], own))
            self._last_layout = lease_ids, encoded
        return encoded
