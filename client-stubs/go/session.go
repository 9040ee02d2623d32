package tensorlease

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// grace is how long the daemon has to report a request's timeout. Only it knows whether the
// model ran.
const grace = 50 * time.Millisecond

// A session is a token with its leases and requests. It may be resumed many times. Everything that
// uses a lease refers to its session, so lease ids of different sessions are never confused.
type session struct {
	conn  *connection
	token string
	cache *leaseCache

	lifetime context.Context
	cancel   context.CancelCauseFunc
}

func newSession(conn *connection, opened *pb.SessionOpened) *session {
	s := &session{conn: conn, token: opened.Session}
	s.lifetime, s.cancel = context.WithCancelCause(context.Background())
	s.cache = &leaseCache{session: s, regions: map[uint64]*region{}, turn: make(chan struct{}, 1)}
	return s
}

// ended returns why the session's leases can be used no more, or nil.
func (s *session) ended() error { return context.Cause(s.lifetime) }

func (s *session) finish(why *Error) {
	s.cancel(why)
	s.cache.trim()
}

// holdings lists what the next daemon must keep. It frees anything else that it has for us.
func (s *session) holdings() *pb.Holdings {
	holdings := &pb.Holdings{LeaseIds: s.cache.listForResuming()}
	for key := range s.conn.sequences.Range {
		sequence := key.(*Sequence)
		open := &pb.Holdings_OpenSequence{Model: sequence.model.name, Sequence: sequence.key}
		holdings.Sequences = append(holdings.Sequences, open)
	}
	return holdings
}

// infer runs a model once. See send for abandon.
func (s *session) infer(
	ctx context.Context, request *pb.InferRequest, abandon func(settled <-chan struct{}),
) (response *pb.InferResponse, err error) {
	rpc := func(ctx context.Context, options ...grpc.CallOption) (err error) {
		response, err = s.conn.stub.Infer(ctx, request, options...)
		return err
	}
	err = s.send(ctx, requestCall, request, abandon, rpc)
	return response, err
}

// stream passes each response to each, until that returns false.
func (s *session) stream(
	ctx context.Context, request *pb.InferRequest, abandon func(settled <-chan struct{}), each func(*Result) bool,
) error {
	return s.send(ctx, streamCall, request, abandon, func(ctx context.Context, options ...grpc.CallOption) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		parts, err := s.conn.stub.InferStream(ctx, &pb.InferStreamRequest{Request: request}, options...)
		for err == nil {
			var part *pb.InferStreamResponse
			if part, err = parts.Recv(); err == nil && !each(newResult(part.Response, nil)) {
				return failure(ErrCancelled, "the stream was left").after(OutcomeUnknown)
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
}

// send numbers a request, unless it is a step, and has rpc send it. If the request may use memory
// after the call, as after a timeout, abandon is first given a channel that is closed when it has settled.
func (s *session) send(
	ctx context.Context, kind callKind, request *pb.InferRequest, abandon func(settled <-chan struct{}),
	rpc func(context.Context, ...grpc.CallOption) error,
) error {
	if request.Sequence != nil && !request.SequenceStart {
		kind = laterStepCall
	}
	inline := 0
	for _, input := range request.Inputs {
		inline += len(input.GetData())
	}
	held, err := s.conn.calls.enter(ctx, shareKey{kind, request.Model}, inline)
	if err != nil {
		return err
	}
	request.Session, request.Number = s.token, cmp.Or(request.Number, s.conn.numbers.Add(1))
	request.InlineLimit = proto.Uint64(math.MaxUint64) // so that the daemon makes no lease for outputs
	abandoned := true                                  // even if a stream's consumer panics
	defer func() {
		held.leave()
		if !abandoned || !needsSettling(request) {
			return
		}
		settled := make(chan struct{})
		go func() {
			s.settle(request.Number)
			close(settled)
		}()
		abandon(settled)
	}()
	err = s.conn.call(ctx, s, false, func(options ...grpc.CallOption) error {
		deadline, ok := ctx.Deadline()
		if !ok {
			return rpc(ctx, options...)
		}
		request.TimeoutUs = micros(time.Until(deadline))
		lenient, cancel := withLaterDeadline(ctx, deadline.Add(grace))
		defer cancel()
		return rpc(lenient, options...)
	})
	abandoned = err != nil && asError(err).unsettled
	return err
}

// needsSettling reports whether a request names memory, or is a step, which must not arrive late.
func needsSettling(request *pb.InferRequest) bool {
	return request.Sequence != nil || request.OutputRoom != nil ||
		slices.ContainsFunc(request.Inputs, func(input *pb.Tensor) bool { return input.GetSlice() != nil }) ||
		slices.ContainsFunc(request.Outputs, func(output *pb.RequestedOutput) bool { return output.Slice != nil })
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

// settle retries until the daemon answers or the session ends. Only then is the memory safe.
func (s *session) settle(number uint64) {
	for s.ended() == nil {
		held, timeoutUs := s.conn.calls.enterToSettle()
		request := &pb.SettleRequest{Session: s.token, Number: number, TimeoutUs: timeoutUs}
		_, err := ask(s.lifetime, s.conn, s, s.conn.stub.Settle, request)
		held.leave()
		if err == nil {
			return
		}
		pause(s.lifetime, retryPause)
	}
}

// tell makes a call that must reach a daemon. It retries for as long as the session lasts.
func tell[Request, Response any](
	s *session, method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) error {
	for {
		_, err := ask(s.lifetime, s.conn, s, method, request)
		if s.ended() != nil {
			return nil
		}
		// The daemon refuses the calls of a connection that is full and makes no progress.
		if err == nil || !(isForNextDaemon(asError(err)) || refusedFor(err, ErrLimitExceeded)) {
			return err
		}
		pause(s.lifetime, retryPause)
	}
}
