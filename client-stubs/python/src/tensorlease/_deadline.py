"""A call's deadline. It remembers the caller's timeout, so that errors can quote it."""

from __future__ import annotations

import math
import numbers
import re
import time

from tensorlease._errors import Error, Reason, failure, invalid
from tensorlease.v1 import tensorlease_pb2 as pb

_A_YEAR = 365 * 24 * 3600.0
_TIME_TO_ANSWER_SECONDS = 3.0
"""The daemon's last check of Triton may take 2 s beyond a wait."""


class Deadline:
    __slots__ = ("_timeout", "at")

    def __init__(self, at: float, timeout: float) -> None:
        self.at = at
        """On the monotonic clock."""
        self._timeout = timeout

    def seconds_left(self) -> float | None:
        return None if self is NEVER else max(self.at - time.monotonic(), 0.0)

    def micros_left(self) -> int:
        """The `timeout_us` of a request, in which 0 means none."""
        return 0 if self is NEVER else max(int((self.at - time.monotonic()) * 1e6), 1)

    def with_time_to_answer(self) -> Deadline:
        """When to stop expecting the answer of a daemon that was asked to wait until now."""
        return self if self is NEVER else Deadline(self.at + _TIME_TO_ANSWER_SECONDS, self._timeout)

    def halfway(self, least_seconds: float) -> Deadline:
        """Leaves half of the time for something else, if the first half is not too short."""
        now = time.monotonic()
        at = now + max((self.at - now) / 2, least_seconds)
        return Deadline(at, self._timeout) if at < self.at else self

    def message(self, obstacle: str) -> str:
        return f"the timeout of {self} passed: {obstacle}"

    def missed(self, awaited: str) -> Error:
        return failure(Reason.TIMEOUT, self.message(f"still waiting for {awaited}"))

    def quote_in(self, error: pb.Error) -> None:
        """Rewrites the daemon's TIMEOUT to quote the caller's timeout, not what was left of it."""
        if error.reason == pb.REASON_TIMEOUT and self is not NEVER:
            error.message = re.sub(r"(?<=the timeout of )\S+", str(self), error.message)

    def __lt__(self, other: Deadline) -> bool:
        return self.at < other.at

    def __str__(self) -> str:
        return f"{self._timeout:g}s" if self._timeout >= 1 else f"{self._timeout * 1000:g}ms"


NEVER = Deadline(math.inf, math.inf)


def seconds(value: float, name: str) -> float:
    """Checks a caller's duration. One that is negative has passed already."""
    if not isinstance(value, (float, int, numbers.Real)) or math.isnan(value):
        raise invalid(f"{name} must be a number of seconds, not {value!r}")
    return min(max(float(value), 0.0), _A_YEAR)


def deadline_after(timeout: float | None, name: str = "timeout") -> Deadline:
    if timeout is None:
        return NEVER
    timeout = seconds(timeout, name)
    return Deadline(time.monotonic() + timeout, timeout)
