"""A call on the shared connection, and what becomes of it when no daemon is there to take it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from tensorlease._line import encode
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

_MAY_HAVE_RUN = (pb.OUTCOME_RAN, pb.OUTCOME_UNKNOWN)


def is_for_next_daemon(answer: Frame) -> bool:
    """Whether a daemon that is leaving has turned a call away untouched."""
    error = answer.error
    return error.reason == pb.REASON_SHUTTING_DOWN and error.outcome not in _MAY_HAVE_RUN


def parse_request(method: str, request: bytes) -> Any:
    return getattr(pb, f"{method}Request").FromString(request)


class Call:
    __slots__ = ("expires_at", "frame", "handler", "is_cancelled", "made_at", "patience")

    def __init__(
        self, frame: Frame, handler: Callable[[Frame], None], made_at: float, patience: float
    ) -> None:
        self.frame = frame
        self.handler = handler
        self.made_at = made_at
        """The instant from which the request's own durations count."""
        self.patience = patience
        """How many seconds it may wait for a daemon."""
        self.expires_at = math.inf
        self.is_cancelled = False

    def begin_waiting(self) -> None:
        self.expires_at = min(self.expires_at, time.monotonic() + self.patience, self._deadline())

    def encode_late(self) -> bytes:
        """The frame, with the time that has passed taken off the request's durations."""
        frame = self.frame
        request, timed = self._parse()
        passed = int((time.monotonic() - self.made_at) * 1e6)
        for name in ("timeout_us", "wait_us"):
            if micros := getattr(timed, name, 0):
                setattr(timed, name, max(micros - passed, 1))
        late = request.SerializeToString()
        return encode(
            Frame(call=frame.call, method=frame.method, request=late, window=frame.window)
        )

    def given_up(self, unavailable: pb.Error) -> Frame:
        """Its last frame, if it was never sent."""
        error = unavailable
        if self.is_cancelled:
            error = pb.Error(reason=pb.REASON_CANCELLED, message="the call was cancelled")
        elif self._deadline() <= time.monotonic():
            message = f"timed out: {unavailable.message}"
            error = pb.Error(reason=pb.REASON_TIMEOUT, message=message, retryable=True)
        last = Frame(error=error)
        last.error.outcome, last.error.settled = pb.OUTCOME_NOT_RUN, True
        return last

    def _deadline(self) -> float:
        micros: int = getattr(self._parse()[1], "timeout_us", 0)
        return self.made_at + micros / 1e6 if micros else math.inf

    def _parse(self) -> tuple[Any, Any]:
        """The request, and the part of it that has its durations."""
        request = parse_request(self.frame.method, self.frame.request)
        return request, getattr(request, "request", request)
