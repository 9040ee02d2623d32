package tensorlease

import (
	"context"
	"errors"
	"io/fs"
	"os"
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
	// discarded says that it only awaits its Release. The stock's mutex guards it.
	discarded bool
}

func openRegion(s *session, info *pb.LeaseInfo) (*region, error) {
	r := &region{session: s, info: info}
	if r.onGPU() {
		return r, nil
	}
	var err error
	if r.window, err = window.Open(info.Path, int(info.ByteSize)); err != nil {
		return nil, cannotMap(info.Path, err)
	}
	return r, nil
}

func (r *region) onGPU() bool { return Memory(r.info.Memory) == CUDAMemory }

// check returns why the region cannot be used, or nil.
func (r *region) check() error {
	if lost := r.lost.Load(); lost != nil {
		return lost
	}
	return r.session.ended()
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

// upload copies data into GPU memory, and calls done when the daemon has finished with it. A chunk
// is never cancelled: it has no number to settle it by, and might land on top of a later one.
func (r *region) upload(ctx context.Context, offset uint64, data []byte, done func()) error {
	s := r.session
	_, err := detach(ctx, func(uncancelled context.Context) (struct{}, error) {
		defer done()
		for chunk := range slices.Chunk(data, chunkBytes) {
			if ctx.Err() != nil {
				return struct{}{}, contextError(ctx)
			}
			request := &pb.WriteRequest{Session: s.token, LeaseId: r.info.Id, Offset: offset, Data: chunk}
			if _, err := ask(uncancelled, s.link, s, s.link.stub.Write, request); err != nil {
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
			response, err := ask(uncancelled, s.link, s, s.link.stub.Read, request)
			if err != nil {
				return nil, err
			}
			data = append(data, response.Data...)
		}
		return data, nil
	}, func([]byte) {})
}

// readOnce copies a slice out of a lease that is not worth mapping.
func readOnce(info *pb.LeaseInfo, from *pb.Slice) ([]byte, *Error) {
	file, err := os.Open(info.Path)
	if err != nil {
		return nil, cannotMap(info.Path, err)
	}
	defer file.Close()
	data := make([]byte, from.ByteSize)
	if _, err := file.ReadAt(data, int64(from.Offset)); err != nil {
		return nil, failure(ErrLeaseLost, "cannot read %s: %v", info.Path, err).because(err)
	}
	return data, nil
}

func cannotMap(path string, err error) *Error {
	problem := errors.Unwrap(err).Error()
	if errors.Is(err, fs.ErrNotExist) {
		problem = "this process does not see the daemon's /dev/shm. Share it: --ipc=container:NAME or " +
			"--ipc=host in Docker, one memory-backed emptyDir at /dev/shm in a pod"
	}
	return failure(ErrMemoryUnavailable, "cannot map %s: %s", path, problem).because(err)
}
