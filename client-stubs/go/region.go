package tensorlease

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tensorlease/tensorlease/client-stubs/go/internal/window"
	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

const chunkBytes = 4 << 20 // of one Write or Read

// A region is the memory of one of the daemon's leases.
type region struct {
	session *session
	info    *pb.LeaseInfo
	window  *window.Window        // nil for GPU memory; only the region's holder uses it
	lost    atomic.Pointer[Error] // why it can be used no more
	expiry  *time.Timer           // runs while it is idle
	used    uint64                // the bytes from its start that may not be zeros
	// discarded says that it only awaits its Release. The cache's mutex guards it.
	discarded bool
	// servesRequest says that it comes back once a plain request has settled. That mutex guards it too.
	servesRequest bool
}

func (r *region) onGPU() bool { return Memory(r.info.Memory) == CUDAMemory }

// check returns why the region cannot be used, or nil.
func (r *region) check() error {
	if lost := r.lost.Load(); lost != nil {
		return lost
	}
	return r.session.ended()
}

// noteFailure keeps a region that the daemon may have lost from being used again.
func (r *region) noteFailure(err error) {
	if errors.Is(err, ErrLeaseLost) || errors.Is(err, ErrLeaseUnknown) {
		r.lost.CompareAndSwap(nil, asError(err).after(OutcomeNotRun))
	}
}

// detachSlices cuts the region off from the slices of it that were handed out.
func (r *region) detachSlices() {
	if r.window != nil && r.window.IsOpen() {
		r.noteRemapping(r.window.Move())
	}
}

func (r *region) noteRemapping(err error) {
	if err != nil {
		r.lost.Store(cannotMap(r.info.Path, err))
	}
}

// upload copies data into GPU memory, and calls done when the daemon has finished with it. A Write
// is never cancelled, since it cannot be settled and might overwrite a later one.
func (r *region) upload(ctx context.Context, offset uint64, data []byte, done func()) error {
	s := r.session
	_, err := detach(ctx, func(uncancelled context.Context) (struct{}, error) {
		defer done()
		for chunk := range slices.Chunk(data, chunkBytes) {
			if ctx.Err() != nil {
				return struct{}{}, contextError(ctx)
			}
			request := &pb.WriteRequest{Session: s.token, LeaseId: r.info.Id, Offset: offset, Data: chunk}
			if _, err := ask(uncancelled, s.conn, s, s.conn.stub.Write, request); err != nil {
				return struct{}{}, err
			}
			offset += uint64(len(chunk))
		}
		return struct{}{}, nil
	}, func(struct{}) {})
	return err
}

// download copies a slice out of GPU memory, and calls done when the daemon has finished with it.
func (s *session) download(ctx context.Context, from *pb.Slice, done func()) ([]byte, error) {
	return detach(ctx, func(uncancelled context.Context) ([]byte, error) {
		defer done()
		data := make([]byte, 0, from.ByteSize)
		for start := uint64(0); start < from.ByteSize; start += chunkBytes {
			if ctx.Err() != nil {
				return nil, contextError(ctx)
			}
			request := &pb.ReadRequest{Session: s.token, Slice: &pb.Slice{
				LeaseId:  from.LeaseId,
				Offset:   from.Offset + start,
				ByteSize: min(from.ByteSize-start, chunkBytes),
			}}
			response, err := ask(uncancelled, s.conn, s, s.conn.stub.Read, request)
			if err != nil {
				return nil, err
			}
			data = append(data, response.Data...)
		}
		return data, nil
	}, func([]byte) {})
}

func cannotMap(path string, err error) *Error {
	problem := errors.Unwrap(err).Error()
	if errors.Is(err, fs.ErrNotExist) {
		problem = "this process does not see the daemon's /dev/shm. Share it: --ipc=container:NAME or " +
			"--ipc=host in Docker, one memory-backed emptyDir at /dev/shm in a pod"
	}
	return failure(ErrMemoryUnavailable, "cannot map %s: %s", path, problem).because(err)
}
