package tensorlease

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// timeoutGrace is how long the daemon has to report a request's timeout. Only it knows whether the
// model ran.
const timeoutGrace = 250 * time.Millisecond

// A session is the token, leases and requests that go together. It may be resumed many times.
// Whatever names a lease refers to its session, so its ids never meet those of the next.
type session struct {
	link    *link
	token   string
	stock   *stock
	numbers atomic.Uint64 // of requests

	lifetime context.Context
	cancel   context.CancelCauseFunc
}

func newSession(l *link, opened *pb.SessionOpened) *session {
	s := &session{link: l, token: opened.Session}
	s.lifetime, s.cancel = context.WithCancelCause(context.Background())
	s.stock = &stock{session: s, regions: map[uint64]*region{}}
	return s
}

// ended returns why the session's leases can be used no more, or nil.
func (s *session) ended() error { return context.Cause(s.lifetime) }

func (s *session) finish(why *Error) {
	s.cancel(why)
	s.stock.trim()
}

// send numbers a request and has rpc send it. If the request may outlast the call, as after a
// timeout, abandon is first given a channel that is closed once it can touch no memory any more.
func (s *session) send(
	ctx context.Context, kind callKind, request *pb.InferRequest, abandon func(settled <-chan struct{}),
	rpc func(context.Context, ...grpc.CallOption) error,
) error {
	if request.Sequence != nil && !request.SequenceStart {
		kind = laterStepCall
	}
	held, err := s.link.calls.enter(ctx, kind)
	if err != nil {
		return err
	}
	request.Session, request.Number = s.token, s.numbers.Add(1)
	abandoned := true // even if a stream's consumer panics
	defer func() {
		if !abandoned {
			held.leave()
			return
		}
		settled := make(chan struct{})
		go func() {
			s.settle(request.Number) // in the request's place
			held.leave()
			close(settled)
		}()
		abandon(settled)
	}()
	err = s.link.call(ctx, s, false, func(options ...grpc.CallOption) error {
		deadline, ok := ctx.Deadline()
		if !ok {
			return rpc(ctx, options...)
		}
		request.TimeoutUs = micros(time.Until(deadline))
		lenient, cancel := withLaterDeadline(ctx, deadline.Add(timeoutGrace))
		defer cancel()
		return rpc(lenient, options...)
	})
	abandoned = err != nil && asError(err).unsettled
	return err
}

// withLaterDeadline returns a context that follows its parent's cancellation, but not its deadline.
func withLaterDeadline(parent context.Context, deadline time.Time) (context.Context, func()) {
	ctx, cancel := context.WithDeadline(context.WithoutCancel(parent), deadline)
	stop := context.AfterFunc(parent, func() {
		if errors.Is(parent.Err(), context.Canceled) {
			cancel()
		}
	})
	return ctx, func() {
		stop()
		cancel()
	}
}

// settle insists, since only the daemon's word or the session's end makes the memory safe.
func (s *session) settle(number uint64) {
	request := &pb.SettleRequest{Session: s.token, Number: number}
	for s.ended() == nil {
		if response, err := ask(s.lifetime, s.link, s, s.link.stub.Settle, request); err == nil {
			for _, id := range response.LeaseIds {
				s.release(id)
			}
			return
		}
		pause(s.lifetime, retryInterval)
	}
}

// release gives a lease back in the background.
func (s *session) release(id uint64) {
	go tell(s, s.link.stub.Release, &pb.ReleaseRequest{Session: s.token, LeaseId: id})
}

// tell makes a call that must reach a daemon, however long there is none, while the session lasts.
func tell[Request, Response any](
	s *session, method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) error {
	for {
		_, err := ask(s.lifetime, s.link, s, method, request)
		if s.ended() != nil {
			return nil
		}
		// The daemon refuses every call of a connection for which it holds too many bytes.
		if err == nil || !(isForNextDaemon(asError(err)) || refusedFor(err, ErrLimitExceeded)) {
			return err
		}
		pause(s.lifetime, retryInterval)
	}
}
