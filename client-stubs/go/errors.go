package tensorlease

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// A Reason says why a call failed, for use with [errors.Is]. tensorlease.proto explains each.
type Reason pb.Reason

// The reasons.
const (
	ErrInvalidRequest    = Reason(pb.Reason_REASON_INVALID_REQUEST)
	ErrLimitExceeded     = Reason(pb.Reason_REASON_LIMIT_EXCEEDED)
	ErrMethodUnknown     = Reason(pb.Reason_REASON_METHOD_UNKNOWN)
	ErrPermissionDenied  = Reason(pb.Reason_REASON_PERMISSION_DENIED)
	ErrTimeout           = Reason(pb.Reason_REASON_TIMEOUT)
	ErrCancelled         = Reason(pb.Reason_REASON_CANCELLED)
	ErrShuttingDown      = Reason(pb.Reason_REASON_SHUTTING_DOWN)
	ErrDaemonUnavailable = Reason(pb.Reason_REASON_DAEMON_UNAVAILABLE)
	ErrInternal          = Reason(pb.Reason_REASON_INTERNAL)

	ErrSessionUnknown     = Reason(pb.Reason_REASON_SESSION_UNKNOWN)
	ErrLeaseUnknown       = Reason(pb.Reason_REASON_LEASE_UNKNOWN)
	ErrLeaseLost          = Reason(pb.Reason_REASON_LEASE_LOST)
	ErrSliceOutOfRange    = Reason(pb.Reason_REASON_SLICE_OUT_OF_RANGE)
	ErrSliceBusy          = Reason(pb.Reason_REASON_SLICE_BUSY)
	ErrOutOfMemory        = Reason(pb.Reason_REASON_OUT_OF_MEMORY)
	ErrMemoryUnavailable  = Reason(pb.Reason_REASON_MEMORY_UNAVAILABLE)
	ErrRegistrationFailed = Reason(pb.Reason_REASON_REGISTRATION_FAILED)
	ErrRequestBarred      = Reason(pb.Reason_REASON_REQUEST_BARRED)
	ErrQuotaExceeded      = Reason(pb.Reason_REASON_QUOTA_EXCEEDED)

	ErrModelUnavailable = Reason(pb.Reason_REASON_MODEL_UNAVAILABLE)
	ErrModelChanged     = Reason(pb.Reason_REASON_MODEL_CHANGED)
	ErrModelDecoupled   = Reason(pb.Reason_REASON_MODEL_DECOUPLED)
	ErrModelFailed      = Reason(pb.Reason_REASON_MODEL_FAILED)
	ErrTensorUnknown    = Reason(pb.Reason_REASON_TENSOR_UNKNOWN)
	ErrTensorMismatch   = Reason(pb.Reason_REASON_TENSOR_MISMATCH)
	ErrOutputTooSmall   = Reason(pb.Reason_REASON_OUTPUT_TOO_SMALL)

	ErrUpstreamUnavailable = Reason(pb.Reason_REASON_UPSTREAM_UNAVAILABLE)
	ErrUpstreamRejected    = Reason(pb.Reason_REASON_UPSTREAM_REJECTED)
	ErrOverloaded          = Reason(pb.Reason_REASON_OVERLOADED)

	ErrSequenceNotStarted = Reason(pb.Reason_REASON_SEQUENCE_NOT_STARTED)
	ErrSequenceInUse      = Reason(pb.Reason_REASON_SEQUENCE_IN_USE)
	ErrSequenceLost       = Reason(pb.Reason_REASON_SEQUENCE_LOST)
	ErrSequenceStepMissed = Reason(pb.Reason_REASON_SEQUENCE_STEP_MISSED)

	ErrRevoked = Reason(pb.Reason_REASON_REVOKED)
)

// String returns the reason's stable name, such as "LEASE_LOST".
func (r Reason) String() string { return strings.TrimPrefix(pb.Reason(r).String(), "REASON_") }

// Error returns the same as [Reason.String].
func (r Reason) Error() string { return r.String() }

// An Outcome says whether the model ran for a request that failed.
type Outcome pb.Outcome

// The outcomes.
const (
	OutcomeNotRun  = Outcome(pb.Outcome_OUTCOME_NOT_RUN)
	OutcomeRan     = Outcome(pb.Outcome_OUTCOME_RAN)
	OutcomeUnknown = Outcome(pb.Outcome_OUTCOME_UNKNOWN) // it may have run, or may yet
)

// String returns the outcome's stable name, such as "NOT_RUN".
func (o Outcome) String() string { return strings.TrimPrefix(pb.Outcome(o).String(), "OUTCOME_") }

// An Error describes a failed call. With [errors.Is] it matches its Reason, and also
// [context.DeadlineExceeded], [context.Canceled] or [fs.ErrClosed] if that was the cause.
type Error struct {
	Reason  Reason
	Message string // what happened, to what, and what to do
	Outcome Outcome
	// Retryable reports whether a retry may succeed. A retry is safe if Outcome is OutcomeNotRun.
	Retryable bool

	Tensor          string // the tensor at fault, if there is one
	NeededByteSize  int    // for ErrOutputTooSmall
	UpstreamMessage string // Triton's message, if the error came from Triton

	unsettled bool // the request may still touch its memory
	cause     error
}

// Error returns the message.
func (e *Error) Error() string { return "tensorlease: " + e.Message }

// Is reports whether target is the error's reason.
func (e *Error) Is(target error) bool {
	return target == e.Reason || (e.Reason == ErrTimeout && target == context.DeadlineExceeded)
}

// Unwrap returns the error of the context or the system that caused this one, if any did.
func (e *Error) Unwrap() error { return e.cause }

// after returns a copy of the error with another outcome.
func (e Error) after(outcome Outcome) *Error {
	e.Outcome, e.unsettled = outcome, outcome == OutcomeUnknown
	return &e
}

func (e Error) because(cause error) *Error {
	e.cause = cause
	return &e
}

// failure is an error that the library found itself.
func failure(reason Reason, format string, args ...any) *Error {
	return &Error{
		Reason:    reason,
		Message:   fmt.Sprintf(format, args...),
		Outcome:   OutcomeNotRun,
		Retryable: reason == ErrTimeout || reason == ErrDaemonUnavailable,
	}
}

func closedError(reason Reason, what string) *Error {
	return failure(reason, "this %s is closed", what).because(fs.ErrClosed)
}

const deadlinePassed = "the context's deadline passed"

// daemonsTimeout matches the daemon's quote of the time left, which is not the caller's timeout.
var daemonsTimeout = regexp.MustCompile(`the timeout of \S+ passed`)

func contextError(ctx context.Context) *Error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return failure(ErrCancelled, "the call was cancelled").because(ctx.Err())
	}
	return failure(ErrTimeout, deadlinePassed)
}

func mismatch(name, format string, args ...any) *Error {
	subject := "the tensor"
	if name != "" {
		subject = fmt.Sprintf("tensor %q", name)
	}
	err := failure(ErrTensorMismatch, "%s %s", subject, fmt.Sprintf(format, args...))
	err.Tensor = name
	return err
}

func unknownTensor(owner, kind, name string, known []string) *Error {
	err := failure(ErrTensorUnknown, "%s has no %s %q. It has: %q", owner, kind, name, known)
	err.Tensor = name
	return err
}

func errorFromWire(wire *pb.Error) *Error {
	return &Error{
		Reason:          Reason(wire.GetReason()),
		Message:         daemonsTimeout.ReplaceAllLiteralString(wire.GetMessage(), deadlinePassed),
		Outcome:         max(Outcome(wire.GetOutcome()), OutcomeNotRun),
		Retryable:       wire.GetRetryable(),
		Tensor:          wire.GetTensor(),
		NeededByteSize:  int(wire.GetNeededByteSize()),
		UpstreamMessage: wire.GetUpstreamMessage(),
		unsettled:       !wire.GetSettled(),
	}
}

// asError returns the *Error that every error of this package is, or nil for no error.
func asError(err error) *Error {
	failed, _ := errors.AsType[*Error](err)
	return failed
}

// refusedFor reports whether a call failed for one of these reasons before the model ran.
func refusedFor(err error, reasons ...Reason) bool {
	failed := asError(err)
	return failed != nil && failed.Outcome == OutcomeNotRun && slices.Contains(reasons, failed.Reason)
}
