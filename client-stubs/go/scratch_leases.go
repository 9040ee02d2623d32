package tensorlease

// This file has the leases that plain requests take by themselves, and can mostly do without.

import (
	"context"
	"time"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

const (
	// The daemon refuses a lease within promptAnswer if it can never fit. Otherwise it first waits for room.
	promptAnswer = 100 * time.Millisecond
	// For refusalPause after a wait in vain, requests that can do without a new lease ask for none.
	refusalPause = 2 * time.Second
)

func isForWantOfRoom(err error) bool { return refusedFor(err, ErrOutOfMemory, ErrQuotaExceeded) }

// takeIfFree returns nil if there is no room, while there is still time to do without.
func (c *leaseCache) takeIfFree(ctx context.Context, size uint64, wait time.Duration) (*region, error) {
	if idle := c.takeIdle(&pb.LayoutPart{ByteSize: size}); idle != nil || c.isPaused() {
		c.setServesRequest(idle, true)
		return idle, nil
	}
	halfway := ctx
	if deadline, ok := ctx.Deadline(); ok {
		var cancel func()
		halfway, cancel = context.WithTimeout(ctx, max(time.Until(deadline)/2, promptAnswer))
		defer cancel()
	}
	r, _, err := c.takeOrPause(halfway, size, wait)
	if isForWantOfRoom(err) || (refusedFor(err, ErrTimeout) && !hasExpired(ctx)) {
		return nil, nil
	}
	return r, err
}

// takeInTurn asks again for as long as earlier requests have leases to give back. One request does
// so at a time, so that a lease that is still being granted is not overlooked.
func (c *leaseCache) takeInTurn(ctx context.Context, size uint64, wait time.Duration) (*region, error) {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return nil, contextError(ctx)
	}
	for {
		wasBusy := c.servesRequests()
		r, mayFit, err := c.takeOrPause(ctx, size, wait)
		if !isForWantOfRoom(err) || !mayFit || !(wasBusy || c.servesRequests()) {
			return r, err
		}
	}
}

func (c *leaseCache) takeOrPause(
	ctx context.Context, size uint64, wait time.Duration,
) (_ *region, waitedInVain bool, _ error) {
	askedAt := time.Now()
	r, err := c.take(ctx, &pb.LayoutPart{ByteSize: size}, wait)
	waitedInVain = refusedFor(err, ErrTimeout) || (isForWantOfRoom(err) && time.Since(askedAt) >= promptAnswer)
	if waitedInVain {
		c.mu.Lock()
		c.pausedUntil = time.Now().Add(refusalPause)
		c.mu.Unlock()
	}
	c.setServesRequest(r, true)
	return r, waitedInVain, err
}

func (c *leaseCache) isPaused() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Now().Before(c.pausedUntil)
}

func (c *leaseCache) setServesRequest(r *region, serves bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r != nil {
		r.servesRequest = serves
	}
}

func (c *leaseCache) servesRequests() bool {
	return len(c.ids(func(r *region) bool { return r.servesRequest })) > 0
}
