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

const (
	retryPause = 50 * time.Millisecond
	openWait   = 30 * time.Second
)

// A connection talks to whichever daemon is behind the socket, and knows the current session.
type connection struct {
	settings  clientSettings
	stub      pb.TensorLeaseServiceClient
	calls     *callLimit
	sequences sync.Map      // its keys are each *Sequence that the daemon may hold open
	numbers   atomic.Uint64 // of requests

	state     atomic.Pointer[connectionState] // changed by the sessionKeeper alone
	dialError atomic.Pointer[error]           // of the latest attempt
	close     func()
}

// A connectionState is immutable. When it is replaced, its changed channel is closed.
type connectionState struct {
	session  *session // nil while the daemon is away, and after the end
	obstacle *Error   // why there is no session; nil before the first attempt
	final    bool
	changed  chan struct{}
}

func dial(ctx context.Context, settings clientSettings) (*connection, error) {
	c := &connection{settings: settings, calls: newCallLimit()}
	channel, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(c.dialSocket),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		// The windows are fixed, because adaptive ones cost a ping with every response.
		grpc.WithStaticStreamWindowSize(1<<20),
		grpc.WithStaticConnWindowSize(16<<20),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: retryPause, Multiplier: 1, MaxDelay: retryPause},
			MinConnectTimeout: openWait,
		}),
	)
	if err != nil {
		return nil, failure(ErrInternal, "cannot set up gRPC: %v", err).because(err)
	}
	c.stub = pb.NewTensorLeaseServiceClient(channel)
	c.state.Store(&connectionState{changed: make(chan struct{})})

	lifetime, end := context.WithCancel(context.Background())
	var keeper sync.WaitGroup
	keeper.Go(func() { (&sessionKeeper{conn: c}).run(lifetime) })
	c.close = sync.OnceFunc(func() {
		end()
		keeper.Wait()
		channel.Close()
	})
	if err := c.awaitFirstSession(ctx); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *connection) dialSocket(ctx context.Context, _ string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.settings.socket)
	c.dialError.Store(&err)
	return conn, err
}

func (c *connection) awaitFirstSession(ctx context.Context) error {
	for {
		state := c.state.Load()
		if state.session != nil {
			return nil
		}
		if state.obstacle != nil && !(c.settings.waitForReady && state.obstacle.Retryable) {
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

func (c *connection) publish(state connectionState) {
	state.changed = make(chan struct{})
	close(c.state.Swap(&state).changed)
}

// unreachable is the error for a daemon that is not there, with the likely fix.
func (c *connection) unreachable() *Error {
	socket := c.settings.socket
	last := c.dialError.Load()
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
