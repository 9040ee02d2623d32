"""A call on the shared socket, which may have to wait in a queue before it is sent."""

from __future__ import annotations

import time
from collections.abc import Callable

from tensorlease._call_socket import encode
from tensorlease._deadline import Deadline
from tensorlease.v1 import tensorlease_pb2 as pb
from tensorlease.v1.lane_pb2 import Frame

GRACE_SECONDS = 0.05
"""How long after a deadline we wait for the daemon's own TIMEOUT, which knows the outcome."""

_PLACE_BYTES = 32 << 10
_MAY_HAVE_RUN = (pb.OUTCOME_RAN, pb.OUTCOME_UNKNOWN)
_BEFORE_INFERENCE = ("DescribeModel", "PlanLayout", "Lease")


def is_for_next_daemon(answer: Frame) -> bool:
    """Whether a daemon that is shutting down refused a call without acting on it."""
    error = answer.error
    return error.reason == pb.REASON_SHUTTING_DOWN and error.outcome not in _MAY_HAVE_RUN


def unanswered(path: str, method: str, deadline: Deadline) -> Frame:
    """Makes the error frame for a call that was sent, and whose deadline passed unanswered."""
    message = deadline.message(f"the tensorlease daemon at {path} did not answer")
    error = pb.Error(reason=pb.REASON_TIMEOUT, message=message, retryable=True)
    error.outcome = pb.OUTCOME_NOT_RUN if method in _BEFORE_INFERENCE else pb.OUTCOME_UNKNOWN
    return Frame(error=error)


class Call:
    __slots__ = (
        "deadline",
        "frame",
        "handler",
        "is_background",
        "is_cancelled",
        "is_urgent",
        "made_at",
        "model",
        "places",
    )

    def __init__(
        self,
        frame: Frame,
        handler: Callable[[Frame], None],
        made_at: float,
        deadline: Deadline,
        *,
        model: str,
        is_background: bool,
    ) -> None:
        self.frame = frame
        self.handler = handler
        self.made_at = made_at
        """The instant from which the request's own durations count."""
        self.deadline = deadline
        self.model = model
        """Empty unless it is an inference."""
        self.places = 0 if is_background else 1 + len(frame.request) // _PLACE_BYTES
        """What it counts for in the `CallLimit`."""
        self.is_background = is_background
        """No caller waits for a background call, so it stays queued as long as necessary."""
        self.is_urgent = False
        self.is_cancelled = False

    def encode_late(self) -> bytes:
        """Returns the frame, with the time spent waiting subtracted from its timeouts."""
        frame = self.frame
        if not hasattr(pb, f"{frame.method}Request"):  # The deadline is still kept on our side.
            return encode(frame)
        request = getattr(pb, f"{frame.method}Request").FromString(frame.request)
        timed = getattr(request, "request", request)
        passed = int((time.monotonic() - self.made_at) * 1e6)
        for name in ("timeout_us", "wait_us"):
            if micros := getattr(timed, name, 0):
                setattr(timed, name, max(micros - passed, 1))
        late = request.SerializeToString()
        return encode(
            Frame(call=frame.call, method=frame.method, request=late, window=frame.window)
        )

    def given_up(self, unavailable: pb.Error, obstacle: str) -> Frame:
        """Makes the frame that ends this call if it was never sent."""
        error = unavailable
        if self.is_cancelled:
            error = pb.Error(reason=pb.REASON_CANCELLED, message="the call was cancelled")
        elif self.deadline.at <= time.monotonic():
            message = self.deadline.message(obstacle)
            error = pb.Error(reason=pb.REASON_TIMEOUT, message=message, retryable=True)
        last = Frame(error=error)
        last.error.outcome, last.error.settled = pb.OUTCOME_NOT_RUN, True
        return last
