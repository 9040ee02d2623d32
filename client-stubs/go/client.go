package tensorlease

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"strings"
	"time"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

const (
	reconnectWait = 10 * time.Second
	mostIdleBytes = 512 << 20
	mostIdleTime  = 10 * time.Second
)

// A ConnectOption configures a client.
type ConnectOption func(*clientSettings)

type clientSettings struct {
	socket        string
	name          string
	waitForReady  bool
	reconnectWait time.Duration
	warmBytes     uint64
	warmTime      time.Duration
}

// WithSocket gives the path of the daemon's socket.
func WithSocket(path string) ConnectOption {
	return func(s *clientSettings) { s.socket = path }
}

// WithName sets the name that `tensorlease status` shows. The default is the program's.
func WithName(name string) ConnectOption {
	return func(s *clientSettings) { s.name = name }
}

// WithWaitForReady makes [Connect] wait for the daemon and Triton, for as long as its context
// allows. Without it the daemon must be up, and Triton need not be.
func WithWaitForReady() ConnectOption {
	return func(s *clientSettings) { s.waitForReady = true }
}

// WithReconnectWait sets how long a call waits for the next daemon. The default is 10 seconds.
func WithReconnectWait(wait time.Duration) ConnectOption {
	return func(s *clientSettings) { s.reconnectWait = wait }
}

// WithWarmMemory sets how many bytes of closed leases the client caches for reuse, and for how
// long. The default is 512 MiB for 10 seconds. The cache is emptied when the daemon runs short of
// memory.
func WithWarmMemory(byteSize uint64, idle time.Duration) ConnectOption {
	return func(s *clientSettings) { s.warmBytes, s.warmTime = byteSize, idle }
}

// A Client is a session with the daemon. It is safe for concurrent use.
type Client struct {
	conn *connection
}

// Connect opens a session. The context bounds only this call: the session lasts until
// [Client.Close], or until the process exits in any way.
func Connect(ctx context.Context, options ...ConnectOption) (*Client, error) {
	settings := clientSettings{
		reconnectWait: reconnectWait, warmBytes: mostIdleBytes, warmTime: mostIdleTime,
	}
	for _, option := range options {
		option(&settings)
	}
	settings.socket = cmp.Or(settings.socket, os.Getenv("TENSORLEASE_SOCKET"), defaultSocket())
	settings.socket = strings.TrimPrefix(strings.TrimPrefix(settings.socket, "unix://"), "unix:")
	settings.name = strings.ToValidUTF8(cmp.Or(settings.name, filepath.Base(os.Args[0])), "?")

	conn, err := dial(ctx, settings)
	if err != nil {
		return nil, err
	}
	client := &Client{conn}
	if settings.waitForReady {
		if err := client.WaitForReady(ctx, "", ""); err != nil {
			client.Close()
			return nil, err
		}
	}
	return client, nil
}

// Close ends the session, with all its leases, sequences and calls. A lease's slices keep their
// contents until that lease is closed too. Close your CUDA handles first. It always returns nil.
func (c *Client) Close() error {
	c.conn.close()
	return nil
}

// Model returns a loaded model, in the version that Triton picks.
func (c *Client) Model(ctx context.Context, name string) (*Model, error) {
	return c.ModelVersion(ctx, name, "")
}

// ModelVersion returns one version of a loaded model.
func (c *Client) ModelVersion(ctx context.Context, name, version string) (*Model, error) {
	model := &Model{conn: c.conn, name: name, version: version}
	if _, err := model.describe(ctx); err != nil {
		return nil, err
	}
	return model, nil
}

// Ready returns nil if the model is ready, and otherwise an error that says why not. With an empty
// name it checks Triton itself.
func (c *Client) Ready(ctx context.Context, model, version string) error {
	return c.ready(ctx, &pb.ReadyRequest{Model: model, Version: version})
}

// WaitForReady is like [Client.Ready], but waits for as long as the context allows.
func (c *Client) WaitForReady(ctx context.Context, model, version string) error {
	err := c.Ready(ctx, model, version)
	for refusedFor(err, ErrUpstreamUnavailable, ErrModelUnavailable) {
		obstacle := asError(err)
		var held place
		if held, err = c.conn.calls.enter(ctx, shareKey{kind: waitingCall}, 0); err == nil {
			err = c.ready(ctx, &pb.ReadyRequest{Model: model, Version: version, WaitUs: micros(time.Minute)})
			held.leave()
		}
		if failed := asError(err); failed != nil && failed.Reason == ErrTimeout {
			return obstacle.because(context.DeadlineExceeded)
		}
	}
	return err
}

func (c *Client) ready(ctx context.Context, request *pb.ReadyRequest) error {
	response, err := ask(ctx, c.conn, nil, c.conn.stub.Ready, request)
	if err == nil && !response.Ready {
		return errorFromWire(response.Obstacle)
	}
	return err
}

// Service returns the generated stub on this client's connection, for the calls that need no
// session: status, statistics, and listing or loading models. Its errors are gRPC's.
func (c *Client) Service() pb.TensorLeaseServiceClient { return c.conn.stub }
