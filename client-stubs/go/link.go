package tensorlease

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

const retryInterval = 100 * time.Millisecond

// A link keeps the process in session, through one daemon after another. Each new daemon is asked
// to resume the session. If it does not know it, another is opened.
type link struct {
	settings clientSettings
	conn     *grpc.ClientConn
	stub     pb.TensorLeaseServiceClient
	calls    *callLimit

	state     atomic.Pointer[linkState] // changed by keep alone
	dialError atomic.Pointer[error]     // of the latest attempt
	close     func()
}

// A linkState never changes. It is replaced, and then changed is closed.
type linkState struct {
	session  *session // nil while the daemon is away, and after the end
	obstacle *Error   // why there is no session; nil before the first attempt
	final    bool
	changed  chan struct{}
}

func dial(ctx context.Context, settings clientSettings) (*link, error) {
	l := &link{settings: settings, calls: newCallLimit()}
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(l.dialSocket),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		// Windows that adapt cost a ping with every reply.
		grpc.WithStaticStreamWindowSize(1<<20),
		grpc.WithStaticConnWindowSize(16<<20),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: retryInterval, Multiplier: 1, MaxDelay: retryInterval},
			MinConnectTimeout: 30 * time.Second,
		}),
	)
	if err != nil {
		return nil, failure(ErrInternal, "cannot set up gRPC: %v", err).because(err)
	}
	l.conn, l.stub = conn, pb.NewTensorLeaseServiceClient(conn)
	l.state.Store(&linkState{changed: make(chan struct{})})

	lifetime, end := context.WithCancel(context.Background())
	var keeper sync.WaitGroup
	keeper.Go(func() { l.keep(lifetime) })
	l.close = sync.OnceFunc(func() {
		end()
		keeper.Wait()
		conn.Close()
	})
	if err := l.awaitFirstSession(ctx); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

func (l *link) dialSocket(ctx context.Context, _ string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", l.settings.socket)
	l.dialError.Store(&err)
	return conn, err
}

func (l *link) awaitFirstSession(ctx context.Context) error {
	for {
		state := l.state.Load()
		if state.session != nil {
			return nil
		}
		if state.obstacle != nil && !(l.settings.waitForReady && state.obstacle.Retryable) {
			return state.obstacle
		}
		select {
		case <-state.changed:
		case <-ctx.Done():
			if state.obstacle != nil {
				return state.obstacle.because(ctx.Err())
			}
			return contextError(ctx)
		}
	}
}

// keep holds a session's stream open until the client is closed.
func (l *link) keep(lifetime context.Context) {
	var current *session
	for lifetime.Err() == nil {
		var obstacle *Error
		current, obstacle = l.attend(lifetime, current)
		switch {
		case lifetime.Err() != nil:
		case obstacle.Reason == ErrRevoked:
			l.end(current, obstacle)
			<-lifetime.Done()
		case obstacle.Reason == ErrSessionUnknown && current != nil:
			current.finish(failure(ErrLeaseLost, "the daemon was stopped and started, and leases from "+
				"before are lost. The client has a new session: lease anew"))
			current = nil
		default:
			l.publish(linkState{obstacle: obstacle})
			pause(lifetime, retryInterval)
		}
	}
	l.end(current, closedError(ErrSessionUnknown, "client"))
	if current != nil {
		current.stock.releaseAtClose()
	}
}

// attend opens or resumes a session, and acts on its events until its stream ends.
func (l *link) attend(lifetime context.Context, current *session) (*session, *Error) {
	request := &pb.OpenSessionRequest{Name: l.settings.name}
	if current != nil {
		request.Resume = current.token
	}
	var attempt attempt
	stream, err := l.stub.OpenSession(lifetime, request, attempt.options()...)
	for err == nil {
		var event *pb.OpenSessionResponse
		event, err = stream.Recv()
		switch {
		case event.GetOpened() != nil:
			if current == nil {
				current = newSession(l, event.GetOpened())
			}
			current.stock.reconcile(event.GetOpened().LeaseIds)
			l.publish(linkState{session: current})
		case event.GetTrim() != nil:
			current.stock.makeRoom()
		case event.GetLeasesLost() != nil:
			lost := event.GetLeasesLost()
			current.stock.lose(lost.LeaseIds, errorFromWire(lost.Error).after(OutcomeNotRun))
		}
	}
	return current, l.explain(lifetime, &attempt, err).after(OutcomeNotRun)
}

func (l *link) end(last *session, why *Error) {
	l.publish(linkState{obstacle: why, final: true})
	if last != nil {
		last.finish(why)
	}
}

func (l *link) publish(state linkState) {
	state.changed = make(chan struct{})
	close(l.state.Swap(&state).changed)
}

// unreachable is the error for a daemon that is not there, with the likely fix.
func (l *link) unreachable() *Error {
	socket := l.settings.socket
	last := l.dialError.Load()
	if last == nil || *last == nil {
		return failure(ErrDaemonUnavailable, "lost the connection to the daemon at %s", socket)
	}
	cause, hint := *last, ""
	switch {
	case errors.Is(cause, fs.ErrNotExist):
		hint = ". Start `tensorlease serve`, or set TENSORLEASE_SOCKET to its socket"
	case errors.Is(cause, syscall.ECONNREFUSED):
		hint = ". The daemon is not running. Start `tensorlease serve`"
	case errors.Is(cause, fs.ErrPermission):
		hint = ". Add this user to the group that owns the socket"
	}
	if errno, ok := errors.AsType[syscall.Errno](cause); ok {
		cause = errno
	}
	return failure(ErrDaemonUnavailable, "cannot reach the tensorlease daemon at %s: %v%s",
		socket, cause, hint).because(cause)
}

func pause(ctx context.Context, duration time.Duration) {
	select {
	case <-time.After(duration):
	case <-ctx.Done():
	}
}
