"""The errors that the library raises, whether the daemon or the library detected them."""

from __future__ import annotations

import enum

from tensorlease.v1 import tensorlease_pb2 as pb


class _Name(str, enum.Enum):
    """An enumeration whose members equal, and print as, their names."""

    def __str__(self) -> str:
        return self.name


class Reason(_Name):
    """Why a call failed. `tensorlease.proto` explains each."""

    UNSPECIFIED = "UNSPECIFIED"
    INVALID_REQUEST = "INVALID_REQUEST"
    LIMIT_EXCEEDED = "LIMIT_EXCEEDED"
    METHOD_UNKNOWN = "METHOD_UNKNOWN"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    TIMEOUT = "TIMEOUT"
    CANCELLED = "CANCELLED"
    SHUTTING_DOWN = "SHUTTING_DOWN"
    DAEMON_UNAVAILABLE = "DAEMON_UNAVAILABLE"
    INTERNAL = "INTERNAL"
    SESSION_UNKNOWN = "SESSION_UNKNOWN"
    LEASE_UNKNOWN = "LEASE_UNKNOWN"
    LEASE_LOST = "LEASE_LOST"
    SLICE_OUT_OF_RANGE = "SLICE_OUT_OF_RANGE"
    SLICE_BUSY = "SLICE_BUSY"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    MEMORY_UNAVAILABLE = "MEMORY_UNAVAILABLE"
    REGISTRATION_FAILED = "REGISTRATION_FAILED"
    REQUEST_BARRED = "REQUEST_BARRED"
    QUOTA_EXCEEDED = "QUOTA_EXCEEDED"
    MODEL_UNAVAILABLE = "MODEL_UNAVAILABLE"
    MODEL_CHANGED = "MODEL_CHANGED"
    MODEL_DECOUPLED = "MODEL_DECOUPLED"
    MODEL_FAILED = "MODEL_FAILED"
    TENSOR_UNKNOWN = "TENSOR_UNKNOWN"
    TENSOR_MISMATCH = "TENSOR_MISMATCH"
    OUTPUT_TOO_SMALL = "OUTPUT_TOO_SMALL"
    UPSTREAM_UNAVAILABLE = "UPSTREAM_UNAVAILABLE"
    UPSTREAM_REJECTED = "UPSTREAM_REJECTED"
    OVERLOADED = "OVERLOADED"
    SEQUENCE_NOT_STARTED = "SEQUENCE_NOT_STARTED"
    SEQUENCE_IN_USE = "SEQUENCE_IN_USE"
    SEQUENCE_LOST = "SEQUENCE_LOST"
    SEQUENCE_STEP_MISSED = "SEQUENCE_STEP_MISSED"
    REVOKED = "REVOKED"


class Outcome(_Name):
    """Whether the model ran for a request that failed."""

    NOT_RUN = "NOT_RUN"
    RAN = "RAN"
    UNKNOWN = "UNKNOWN"


class Error(Exception):
    """A call failed. Its text is for people; programs look at `reason`."""

    reason: Reason = Reason.UNSPECIFIED
    outcome: Outcome = Outcome.NOT_RUN
    retryable: bool = False
    """Whether a retry may succeed. A retry is safe if `outcome` is NOT_RUN."""
    tensor: str = ""
    """The tensor at fault, if there is one."""
    needed_byte_size: int = 0
    """For OUTPUT_TOO_SMALL, the bytes that the output needs."""
    upstream_message: str = ""
    """Triton's message, if the error came from Triton."""


class InvalidRequestError(Error, ValueError):
    """The request is wrong, and sending it again will not help."""


class TimedOutError(Error, TimeoutError):
    """The call's timeout passed. If the daemon is frozen, this is raised 50 ms late."""


class UnavailableError(Error, ConnectionError):
    """The daemon or Triton cannot be reached."""


_CLASSES: dict[Reason, type[Error]] = {
    Reason.INVALID_REQUEST: InvalidRequestError,
    Reason.SLICE_OUT_OF_RANGE: InvalidRequestError,
    Reason.TENSOR_UNKNOWN: InvalidRequestError,
    Reason.TENSOR_MISMATCH: InvalidRequestError,
    Reason.TIMEOUT: TimedOutError,
    Reason.SHUTTING_DOWN: UnavailableError,
    Reason.DAEMON_UNAVAILABLE: UnavailableError,
    Reason.UPSTREAM_UNAVAILABLE: UnavailableError,
}
_REASONS = {getattr(pb, f"REASON_{reason}"): reason for reason in Reason}
_OUTCOMES = {pb.OUTCOME_RAN: Outcome.RAN, pb.OUTCOME_UNKNOWN: Outcome.UNKNOWN}


def failure(reason: Reason, message: str, *, tensor: str = "") -> Error:
    """Makes an error for something that the library found itself."""
    error = _CLASSES.get(reason, Error)(message)
    error.reason = reason
    error.retryable = isinstance(error, TimedOutError | UnavailableError)
    error.tensor = tensor
    return error


def invalid(message: str) -> Error:
    return failure(Reason.INVALID_REQUEST, message)


def mismatch(name: str, problem: str) -> Error:
    return failure(Reason.TENSOR_MISMATCH, f"tensor {name!r} {problem}", tensor=name)


def from_wire(wire: pb.Error) -> Error:
    error = failure(_REASONS.get(wire.reason, Reason.UNSPECIFIED), wire.message, tensor=wire.tensor)
    error.outcome = _OUTCOMES.get(wire.outcome, Outcome.NOT_RUN)
    error.retryable = wire.retryable
    error.needed_byte_size = wire.needed_byte_size
    error.upstream_message = wire.upstream_message
    return error
