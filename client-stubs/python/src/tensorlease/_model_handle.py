"""A model's name and version, with what the client has cached about it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from tensorlease._client_state import ClientState
from tensorlease._deadline import Deadline
from tensorlease._errors import Error, Outcome, Reason, from_wire
from tensorlease._future import Future
from tensorlease._model_info import ModelInfo, ModelMemo, ModelName, model_info
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

T = TypeVar("T")

_NO_INLINE_LIMIT = 2**64 - 1
"""As `inline_limit`, this makes outputs without room come inline, never in a new lease."""
_PLAN_LIFE_SECONDS = 1.0
_CURED_BY_RETRY = (Reason.MODEL_CHANGED, Reason.LEASE_LOST)
_CURED_BY_A_NEW_DESCRIPTION = (Reason.TENSOR_UNKNOWN, Reason.TENSOR_MISMATCH)


class ModelHandle:
    def __init__(self, client: ClientState, name: ModelName) -> None:
        self.client = client
        self.name = name
        self.memo = client.models.get(name) or ModelMemo()
        self.encoded = pb.InferRequest(
            model=name.name, version=name.version, inline_limit=_NO_INLINE_LIMIT
        ).SerializeToString()
        """What every request to this model starts with."""

    def describe(self, deadline: Deadline) -> tuple[ModelInfo, str]:
        """Asks the daemon, and returns the model and its configuration."""
        session = self.client.session(deadline)
        request = self._describe_request(deadline)
        response = session.call("DescribeModel", request, pb.DescribeModelResponse, deadline)
        return self._remember(response), response.config_json

    def describe_soon(self, deadline: Deadline) -> Future[ModelInfo]:
        described: Future[ModelInfo] = Future()

        def answered(frame: Frame) -> None:
            if frame.HasField("error"):
                described.resolve(from_wire(frame.error))
            else:
                described.resolve(self._remember(pb.DescribeModelResponse.FromString(frame.reply)))

        connection = self.client.session(deadline).connection
        request = self._describe_request(deadline).SerializeToString()
        connection.start("DescribeModel", request, answered, deadline=deadline)
        return described

    def known_info(self, inputs: Mapping[str, Any], *, must_be_recent: bool) -> ModelInfo | None:
        """Returns the cached description, or None if the daemon must be asked for a fresh one.

        While the daemon is down this returns None. The caller then waits for the next daemon, and
        does not take memory from a session that may have ended.
        """
        memo, info = self.memo, self.memo.info
        if info is None or not self.client.is_in_session():
            return None
        # The daemon would not report a stale list of outputs, or a stale layout, as an error.
        if must_be_recent and time.monotonic() - memo.described_at > _PLAN_LIFE_SECONDS:
            return None
        for name, value in inputs.items():
            spec = info.inputs.get(name) if type(value) is np.ndarray else None
            # An array of a type that is new to us may be meant for a model that has been reloaded.
            if (
                spec
                and value.dtype != spec.dtype
                and (name, value.dtype.char) not in memo.conversions
            ):
                memo.conversions.add((name, value.dtype.char))
                memo.info = None
        return memo.info

    def with_info(
        self, attempt: Callable[[ModelInfo], T], info: ModelInfo | None, deadline: Deadline
    ) -> T:
        """Makes an attempt, and retries once if it failed because of stale cached data.

        That can be the types to which the inputs were converted, or a cached lease that was lost.
        """
        info = info or self.describe(deadline)[0]
        try:
            return attempt(info)
        except Error as error:
            if not may_be_cured(error):
                raise
            if not is_cured(error, info, fresh := self.describe(deadline)[0]):
                raise
        return attempt(fresh)

    def _describe_request(self, deadline: Deadline) -> pb.DescribeModelRequest:
        return pb.DescribeModelRequest(
            model=self.name.name, version=self.name.version, timeout_us=deadline.micros_left()
        )

    def _remember(self, response: pb.DescribeModelResponse) -> ModelInfo:
        info = self.memo.info = model_info(response.model)
        self.memo.described_at, self.memo.revision = time.monotonic(), info.revision
        self.client.models.setdefault(self.name, self.memo)
        return info


def may_be_cured(error: Error) -> bool:
    is_curable = error.reason in _CURED_BY_RETRY + _CURED_BY_A_NEW_DESCRIPTION
    return is_curable and error.outcome == Outcome.NOT_RUN


def is_cured(error: Error, used: ModelInfo, fresh: ModelInfo) -> bool:
    return error.reason in _CURED_BY_RETRY or fresh.revision != used.revision
