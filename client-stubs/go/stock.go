package tensorlease

import (
	"context"
	"math/bits"
	"slices"
	"sync"
	"time"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

const (
	smallestClass = 64 << 10
	mostSlack     = 4 // an idle region serves requests down to this fraction of its size
	// strayGrace lets a goroutine take up a lease that the last daemon granted just before it went.
	strayGrace = time.Second
	// closeWait bounds what a Close waits for.
	closeWait = 2 * time.Second
)

// A stock is a session's regions. It keeps those that nothing uses warm for a while, so that the
// next lease costs no call, no registration and no page fault.
type stock struct {
	session *session

	mu      sync.Mutex
	regions map[uint64]*region
	idle    []*region // oldest first
	asking  int       // calls for a lease that are under way
	short   bool      // memory ran short during them
}

// sizeClass rounds up by at most an eighth.
func sizeClass(size uint64) uint64 {
	step := max(uint64(1)<<bits.Len64(size-1)>>4, 1)
	return max((size+step-1)/step*step, size)
}

// take returns an idle region that fits, or else a new one.
func (s *stock) take(ctx context.Context, part *pb.LayoutPart, wait time.Duration) (*region, error) {
	if idle := s.takeIdle(part); idle != nil {
		return idle, nil
	}
	// Rounding up must never be the cause of a wait or a refusal.
	exact := max(part.ByteSize, 1)
	if rounded := max(sizeClass(exact), smallestClass); rounded > exact && wait <= 0 {
		region, err := s.lease(ctx, part.Placement, rounded, 0)
		if !refusedFor(err, ErrOutOfMemory, ErrQuotaExceeded) {
			return region, err
		}
	}
	return s.lease(ctx, part.Placement, exact, wait)
}

func (s *stock) takeIdle(part *pb.LayoutPart) *region {
	if Memory(part.Placement.GetMemory()) > HostMemory {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	best, limit := -1, max(part.ByteSize*mostSlack, smallestClass)
	for index, idle := range s.idle {
		if size := idle.info.ByteSize; part.ByteSize <= size && size <= limit {
			best, limit = index, size
		}
	}
	if best < 0 {
		return nil
	}
	region := s.idle[best]
	s.idle = slices.Delete(s.idle, best, best+1)
	region.expiry.Stop()
	return region
}

// lease asks the daemon. The call is never cancelled, or a lease might be granted unknown to us.
func (s *stock) lease(
	ctx context.Context, placement *pb.Placement, size uint64, wait time.Duration,
) (*region, error) {
	session := s.session
	request := &pb.LeaseRequest{
		Session:           session.token,
		Extent:            &pb.LeaseRequest_ByteSize{ByteSize: size},
		Placement:         placement,
		WaitUs:            uint64(max(wait.Microseconds(), 0)),
		RegisterMeanwhile: true,
	}
	return detach(ctx, func(uncancelled context.Context) (*region, error) {
		if wait > 0 {
			held, err := session.link.calls.enter(ctx, waitingCall)
			if err != nil {
				return nil, err
			}
			defer held.leave()
		}
		if deadline, ok := ctx.Deadline(); ok {
			request.TimeoutUs = micros(time.Until(deadline))
		}
		s.countAsking(+1)
		defer s.countAsking(-1)
		response, err := ask(uncancelled, session.link, session, session.link.stub.Lease, request)
		if err != nil {
			return nil, err
		}
		return s.adopt(response.Leases[0])
	}, s.shelve)
}

func (s *stock) countAsking(change int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.asking += change
	s.short = s.short && s.asking > 0
}

func (s *stock) adopt(info *pb.LeaseInfo) (*region, error) {
	region, err := openRegion(s.session, info)
	if err != nil {
		s.session.release(info.Id)
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.regions[info.Id] = region
	return region, nil
}

// shelve takes back a region that no slice and no request can reach.
func (s *stock) shelve(r *region) {
	settings := &s.session.link.settings
	s.mu.Lock()
	defer s.mu.Unlock()
	// The handle of GPU memory may still be open somewhere.
	isPlain := !r.onGPU() && r.info.FallbackReason == ""
	if !isPlain || r.check() != nil || s.short || r.info.ByteSize > settings.warmBytes {
		s.discardLocked(r)
		return
	}
	s.idle = append(s.idle, r)
	r.expiry = time.AfterFunc(settings.warmTime, func() {
		s.evict(func(idle *region) bool { return idle == r })
	})

	var total uint64
	for _, idle := range s.idle {
		total += idle.info.ByteSize
	}
	s.evictLocked(func(idle *region) bool {
		if total <= settings.warmBytes {
			return false
		}
		total -= idle.info.ByteSize
		return true
	})
}

// discard is like shelve, but gives the region back to the daemon.
func (s *stock) discard(r *region) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.discardLocked(r)
}

func (s *stock) discardLocked(r *region) {
	if !r.onGPU() {
		r.window.Close()
	}
	r.discarded = true
	go s.release(r.info.Id)
}

// release keeps a region on the books until it is released, for a Close that comes first.
func (s *stock) release(id uint64) {
	session := s.session
	_ = tell(session, session.link.stub.Release, &pb.ReleaseRequest{Session: session.token, LeaseId: id})
	if session.ended() != nil {
		s.releaseAfterEnd(id)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.regions, id)
}

// evict discards the idle regions that unwanted picks, oldest first.
func (s *stock) evict(unwanted func(*region) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.evictLocked(unwanted)
}

func (s *stock) evictLocked(unwanted func(*region) bool) {
	kept := s.idle[:0]
	for _, idle := range s.idle {
		if unwanted(idle) {
			idle.expiry.Stop()
			s.discardLocked(idle)
		} else {
			kept = append(kept, idle)
		}
	}
	clear(s.idle[len(kept):])
	s.idle = kept
}

func (s *stock) trim() { s.evict(func(*region) bool { return true }) }

// makeRoom answers the daemon's Trim. Nothing is kept until our own calls for more are answered.
func (s *stock) makeRoom() {
	s.mu.Lock()
	s.short = s.asking > 0
	s.mu.Unlock()
	s.trim()
}

// lose marks regions as lost. One that is in use stays mapped until its lease is closed.
func (s *stock) lose(ids []uint64, why *Error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range ids {
		if region := s.regions[id]; region != nil {
			region.lost.Store(why)
		}
	}
	s.evictLocked(func(idle *region) bool { return idle.check() != nil })
}

// reconcile compares our regions with those that a new daemon has kept for us.
func (s *stock) reconcile(surviving []uint64) {
	missing := s.ids(func(r *region) bool { return !slices.Contains(surviving, r.info.Id) })
	s.lose(missing, failure(ErrLeaseLost,
		"this lease did not survive a restart of the daemon. Close it and lease anew"))

	// Those that we do not know had their reply or their Release lost.
	time.AfterFunc(strayGrace, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, id := range surviving {
			if s.regions[id] == nil {
				s.session.release(id)
			}
		}
	})
}

// releaseAtClose is for a session that has ended. The daemon frees GPU memory, and the inputs of an
// ensemble that failed, only on our word.
func (s *stock) releaseAtClose() {
	var releases sync.WaitGroup
	for _, id := range s.ids(func(r *region) bool { return r.onGPU() || r.discarded }) {
		releases.Go(func() { s.releaseAfterEnd(id) })
	}
	releases.Wait()
}

func (s *stock) releaseAfterEnd(id uint64) {
	ctx, cancel := context.WithTimeout(context.Background(), closeWait)
	defer cancel()
	// If this fails, the memory goes with the daemon or with this process.
	_, _ = s.session.link.stub.Release(ctx, &pb.ReleaseRequest{Session: s.session.token, LeaseId: id})
}

func (s *stock) ids(wanted func(*region) bool) (ids []uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, region := range s.regions {
		if wanted(region) {
			ids = append(ids, id)
		}
	}
	return ids
}
