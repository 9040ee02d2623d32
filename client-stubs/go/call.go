package tensorlease

// This file has what all calls share: waiting for a daemon, and converting gRPC's errors.

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// An attempt gathers what gRPC knows of one try at a call.
type attempt struct {
	trailer metadata.MD
	peer    peer.Peer // stays empty if the request never left this process
}

func (a *attempt) options() []grpc.CallOption {
	return []grpc.CallOption{grpc.Trailer(&a.trailer), grpc.Peer(&a.peer)}
}

// explain converts a gRPC error to an *Error.
func (c *connection) explain(ctx context.Context, attempt *attempt, err error) *Error {
	if own := asError(err); own != nil {
		return own
	}
	var wire pb.Error
	if values := attempt.trailer.Get("tensorlease-error-bin"); len(values) > 0 {
		if proto.Unmarshal([]byte(values[0]), &wire) == nil {
			return errorFromWire(&wire)
		}
	}

	var failed *Error
	switch state, status := c.state.Load(), status.Convert(err); {
	case ctx.Err() != nil, status.Code() == codes.DeadlineExceeded:
		failed = contextError(ctx)
	case state.final:
		failed = state.obstacle
	case status.Code() == codes.Unimplemented:
		return failure(ErrMethodUnknown, "the server at %s does not have this call: %s",
			c.settings.socket, status.Message())
	case strings.Contains(status.Message(), "error while marshaling"):
		return failure(ErrInvalidRequest, "%s", status.Message())
	case status.Code() == codes.ResourceExhausted:
		failed = failure(ErrLimitExceeded, "%s. Give large tensors room in a lease", status.Message())
	case hasExpired(ctx): // the daemon's gRPC may hang up a moment before the context's timer fires
		failed = contextError(ctx)
	default:
		failed = c.unreachable()
	}
	if attempt.peer.Addr == nil {
		return failed.after(OutcomeNotRun)
	}
	return failed.after(OutcomeUnknown)
}

func hasExpired(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ok && !time.Now().Before(deadline)
}

// call retries rpc until a daemon answers it, or until owner, if not nil, has ended. If a daemon
// may have acted on it, it is retried only if it is repeatable.
func (c *connection) call(
	ctx context.Context, owner *session, repeatable bool, rpc func(...grpc.CallOption) error,
) error {
	var patience <-chan time.Time
	for {
		state := c.state.Load()
		obstacle := state.obstacle
		switch {
		case state.final:
			return obstacle
		case owner != nil && owner.ended() != nil:
			return owner.ended()
		case ctx.Err() != nil:
			return contextError(ctx)
		case state.session != nil:
			var attempt attempt
			err := rpc(attempt.options()...)
			if err == nil {
				return nil
			}
			obstacle = c.explain(ctx, &attempt, err)
			if !isForNextDaemon(obstacle) || (obstacle.Outcome != OutcomeNotRun && !repeatable) {
				return obstacle
			}
		}

		if patience == nil {
			patience = time.After(c.settings.reconnectWait)
		}
		select {
		case <-state.changed:
		case <-time.After(retryPause):
		case <-ctx.Done():
		case <-patience:
			return obstacle.after(OutcomeNotRun)
		}
	}
}

// isForNextDaemon reports whether an error means that the session's stream is about to end.
func isForNextDaemon(err *Error) bool {
	return err.Reason == ErrDaemonUnavailable || err.Reason == ErrShuttingDown || err.Reason == ErrSessionUnknown
}

// ask makes an idempotent unary call.
func ask[Request, Response any](
	ctx context.Context, c *connection, owner *session,
	method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (response Response, err error) {
	err = c.call(ctx, owner, true, func(options ...grpc.CallOption) (err error) {
		response, err = method(ctx, request, options...)
		return err
	})
	if failed := asError(err); failed != nil {
		return response, failed.after(OutcomeNotRun) // only inference runs a model
	}
	return response, nil
}

// session returns the current session, and waits for the next daemon if need be.
func (c *connection) session(ctx context.Context) (*session, error) {
	for {
		if current := c.state.Load().session; current != nil {
			return current, nil
		}
		if err := c.call(ctx, nil, true, func(...grpc.CallOption) error { return nil }); err != nil {
			return nil, err
		}
	}
}

// withSession makes an attempt in the current session, and a second if the first did not run because
// that session, or a cached lease, turned out to be gone.
func (c *connection) withSession(ctx context.Context, attempt func(*session) error) error {
	for isFirst := true; ; isFirst = false {
		session, err := c.session(ctx)
		if err == nil {
			err = attempt(session)
		}
		if !isFirst || !refusedFor(err, ErrLeaseLost, ErrLeaseUnknown) {
			return err
		}
	}
}

// receive takes a value from a channel that depends on the daemon, so it gives up when a call
// would. If closed is closed first, it returns neither a value nor an error.
func receive[T any](
	ctx context.Context, c *connection, from <-chan T, closed <-chan struct{},
) (value T, ok bool, err error) {
	for ctx.Err() == nil {
		select {
		case value = <-from:
			return value, true, nil
		default:
		}
		changed := c.state.Load().changed
		if _, err := c.session(ctx); err != nil {
			return value, false, err
		}
		select {
		case value = <-from:
			return value, true, nil
		case <-closed:
			return value, false, nil
		case <-changed:
		case <-ctx.Done():
		}
	}
	return value, false, contextError(ctx)
}

// detach runs work that must not be cut short, and waits for it for as long as ctx allows.
// A value that comes too late is passed to unclaimed.
func detach[T any](
	ctx context.Context, work func(context.Context) (T, error), unclaimed func(T),
) (T, error) {
	type outcome struct {
		value T
		err   error
	}
	done := make(chan outcome)
	go func() {
		value, err := work(context.WithoutCancel(ctx))
		select {
		case done <- outcome{value, err}:
		case <-ctx.Done():
			if err == nil {
				unclaimed(value)
			}
		}
	}()
	select {
	case outcome := <-done:
		return outcome.value, outcome.err
	case <-ctx.Done():
		return *new(T), contextError(ctx)
	}
}
