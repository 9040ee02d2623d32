package tensorlease

import (
	"context"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorlease/tensorlease/client-stubs/go/internal/window"
	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

const (
	smallestClass = 64 << 10
	mostSlack     = 4 // an idle region serves requests down to this fraction of its size
	// closeWait bounds what a Close waits for.
	closeWait = 2 * time.Second
)

// A leaseCache tracks a session's regions. It keeps idle ones for a while, so that the next lease
// needs no call, registration or page fault.
type leaseCache struct {
	session *session

	mu      sync.Mutex
	regions map[uint64]*region
	idle    []*region // oldest first
	asking  int       // calls for a lease that are under way
	short   bool      // memory ran short during them

	pausedUntil time.Time     // see refusalPause
	turn        chan struct{} // is full while a request is in takeInTurn

	listings atomic.Uint64 // how often the regions were listed for a new daemon to keep
}

// sizeClass rounds up by at most an eighth.
func sizeClass(size uint64) uint64 {
	step := max(uint64(1)<<bits.Len64(size-1)>>4, 1)
	return max((size+step-1)/step*step, size)
}

// take returns an idle region that fits, or else a new one.
func (c *leaseCache) take(ctx context.Context, part *pb.LayoutPart, wait time.Duration) (*region, error) {
	if idle := c.takeIdle(part); idle != nil {
		return idle, nil
	}
	// Rounding up must not make a lease wait or fail.
	exact := max(part.ByteSize, 1)
	if rounded := max(sizeClass(exact), smallestClass); rounded > exact && wait <= 0 {
		region, err := c.lease(ctx, part.Placement, rounded, 0)
		if !isForWantOfRoom(err) {
			return region, err
		}
	}
	return c.lease(ctx, part.Placement, exact, wait)
}

func (c *leaseCache) takeIdle(part *pb.LayoutPart) *region {
	if Memory(part.Placement.GetMemory()) > HostMemory {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	best, limit := -1, max(part.ByteSize*mostSlack, smallestClass)
	for index, idle := range c.idle {
		if size := idle.info.ByteSize; part.ByteSize <= size && size <= limit {
			best, limit = index, size
		}
	}
	if best < 0 {
		return nil
	}
	region := c.idle[best]
	c.idle = slices.Delete(c.idle, best, best+1)
	region.expiry.Stop()
	return region
}

// lease asks the daemon. The call is never cancelled, or we might miss a lease that was granted.
func (c *leaseCache) lease(
	ctx context.Context, placement *pb.Placement, size uint64, wait time.Duration,
) (*region, error) {
	session := c.session
	request := &pb.LeaseRequest{
		Session:           session.token,
		Extent:            &pb.LeaseRequest_ByteSize{ByteSize: size},
		Placement:         placement,
		WaitUs:            uint64(max(wait.Microseconds(), 0)),
		RegisterMeanwhile: true,
	}
	return detach(ctx, func(uncancelled context.Context) (*region, error) {
		if wait > 0 {
			held, err := session.conn.calls.enter(ctx, shareKey{kind: waitingCall}, 0)
			if err != nil {
				return nil, err
			}
			defer held.leave()
		}
		if deadline, ok := ctx.Deadline(); ok {
			request.TimeoutUs = micros(time.Until(deadline))
		}
		c.countAsking(+1)
		defer c.countAsking(-1)
		for {
			listings := c.listings.Load()
			response, err := ask(uncancelled, session.conn, session, session.conn.stub.Lease, request)
			if err != nil {
				return nil, err
			}
			r := c.add(response.Leases[0])
			// If the session was resumed meanwhile, the list of what to keep may have lacked this one.
			if c.listings.Load() == listings {
				return c.open(r)
			}
			c.discard(r)
		}
	}, c.put)
}

func (c *leaseCache) countAsking(change int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.asking += change
	c.short = c.short && c.asking > 0
}

func (c *leaseCache) add(info *pb.LeaseInfo) *region {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.regions[info.Id] = &region{session: c.session, info: info}
	return c.regions[info.Id]
}

// open maps a region of host memory, or else gives it back.
func (c *leaseCache) open(r *region) (_ *region, err error) {
	if !r.onGPU() {
		if r.window, err = window.Open(r.info.Path, int(r.info.ByteSize)); err != nil {
			c.discard(r)
			return nil, cannotMap(r.info.Path, err)
		}
	}
	return r, nil
}

// listForResuming returns the leases that the next daemon is to keep. It releases all others.
func (c *leaseCache) listForResuming() []uint64 {
	c.listings.Add(1)
	return c.ids(func(r *region) bool { return !r.discarded })
}

// put takes back a region that no slice and no request can reach.
func (c *leaseCache) put(r *region) {
	settings := &c.session.conn.settings
	c.mu.Lock()
	defer c.mu.Unlock()
	r.servesRequest = false
	// The handle of GPU memory may still be open somewhere.
	isPlain := !r.onGPU() && r.info.FallbackReason == ""
	if !isPlain || r.check() != nil || c.short || r.info.ByteSize > settings.warmBytes {
		c.discardLocked(r)
		return
	}
	c.idle = append(c.idle, r)
	r.expiry = time.AfterFunc(settings.warmTime, func() {
		c.evict(func(idle *region) bool { return idle == r })
	})

	var total uint64
	for _, idle := range c.idle {
		total += idle.info.ByteSize
	}
	c.evictLocked(func(idle *region) bool {
		if total <= settings.warmBytes {
			return false
		}
		total -= idle.info.ByteSize
		return true
	})
}

// discard is like put, but gives the region back to the daemon.
func (c *leaseCache) discard(r *region) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.discardLocked(r)
}

func (c *leaseCache) discardLocked(r *region) {
	if r.window != nil {
		r.window.Close()
	}
	r.discarded = true
	go c.release(r.info.Id)
}

// release keeps tracking a region until it is released, in case Close is called meanwhile.
func (c *leaseCache) release(id uint64) {
	session := c.session
	_ = tell(session, session.conn.stub.Release, &pb.ReleaseRequest{Session: session.token, LeaseId: id})
	if session.ended() != nil {
		c.releaseAfterEnd(id)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.regions, id)
}

// evict discards the idle regions that unwanted picks, oldest first.
func (c *leaseCache) evict(unwanted func(*region) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.evictLocked(unwanted)
}

func (c *leaseCache) evictLocked(unwanted func(*region) bool) {
	kept := c.idle[:0]
	for _, idle := range c.idle {
		if unwanted(idle) {
			idle.expiry.Stop()
			c.discardLocked(idle)
		} else {
			kept = append(kept, idle)
		}
	}
	clear(c.idle[len(kept):])
	c.idle = kept
}

func (c *leaseCache) trim() { c.evict(func(*region) bool { return true }) }

// makeRoom empties the cache on the daemon's Trim, and caches nothing until our own lease calls are
// answered.
func (c *leaseCache) makeRoom() {
	c.mu.Lock()
	c.short = c.asking > 0
	c.mu.Unlock()
	c.trim()
}

// lose marks regions as lost. One that is in use stays mapped until its lease is closed.
func (c *leaseCache) lose(ids []uint64, why *Error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, id := range ids {
		if region := c.regions[id]; region != nil {
			region.lost.Store(why)
		}
	}
	c.evictLocked(func(idle *region) bool { return idle.check() != nil })
}

// loseAllBut marks the regions that a new daemon does not have as lost.
func (c *leaseCache) loseAllBut(surviving []uint64) {
	missing := c.ids(func(r *region) bool { return !slices.Contains(surviving, r.info.Id) })
	c.lose(missing, failure(ErrLeaseLost,
		"this lease did not survive a restart of the daemon. Close it and lease anew"))
}

// releaseAtClose is for a session that has ended. The daemon keeps GPU memory, and the inputs of an
// ensemble that failed, until we release them.
func (c *leaseCache) releaseAtClose() {
	var releases sync.WaitGroup
	for _, id := range c.ids(func(r *region) bool { return r.onGPU() || r.discarded }) {
		releases.Go(func() { c.releaseAfterEnd(id) })
	}
	releases.Wait()
}

func (c *leaseCache) releaseAfterEnd(id uint64) {
	ctx, cancel := context.WithTimeout(context.Background(), closeWait)
	defer cancel()
	// If this fails, the memory goes with the daemon or with this process.
	_, _ = c.session.conn.stub.Release(ctx, &pb.ReleaseRequest{Session: c.session.token, LeaseId: id})
}

func (c *leaseCache) ids(wanted func(*region) bool) (ids []uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, region := range c.regions {
		if wanted(region) {
			ids = append(ids, id)
		}
	}
	return ids
}
