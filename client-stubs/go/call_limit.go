package tensorlease

// The client keeps fewer than 4,096 calls open, which every daemon allows. If long calls used up
// that limit, the call that they depend on could never be sent. So they are queued here, which
// leaves room for calls that the daemon answers at once, such as Release.
//
// A Settle lasts as long as a hung model does, so Settles have places of their own.

import (
	"context"
	"time"
)

// A callKind is a class of calls with its own limit.
type callKind int

const (
	requestCall   callKind = iota // the first step of a sequence too, which may wait for a slot
	streamCall                    // waits for its reader
	laterStepCall                 // of a sequence that has started
	waitingCall                   // for room, or for Triton to be ready
	callKinds
)

const (
	mostOpenRequests = 3072
	reservedPlaces   = 128 // for each kind
	mostOpenSettles  = 256
	// crowdedSettle is how long a Settle stays open before it makes way for others that are queued.
	crowdedSettle = 100 * time.Millisecond
)

// A callLimit has a token in one of its channels for each open call.
type callLimit struct {
	shared   chan struct{}
	reserved [callKinds]chan struct{}
	settles  chan struct{}
}

// A place is the right to have one call open.
type place <-chan struct{}

func newCallLimit() *callLimit {
	limit := &callLimit{shared: make(chan struct{}, mostOpenRequests), settles: make(chan struct{}, mostOpenSettles)}
	for kind := range limit.reserved {
		limit.reserved[kind] = make(chan struct{}, reservedPlaces)
	}
	return limit
}

// enter waits for a place.
func (c *callLimit) enter(ctx context.Context, kind callKind) (place, error) {
	select {
	case c.shared <- struct{}{}:
		return c.shared, nil
	default:
	}
	select {
	case c.shared <- struct{}{}:
		return c.shared, nil
	case c.reserved[kind] <- struct{}{}:
		return c.reserved[kind], nil
	case <-ctx.Done():
		return nil, contextError(ctx)
	}
}

// enterToSettle waits for a place. If the call must make way for others, it also gives its timeout.
func (c *callLimit) enterToSettle() (_ place, timeoutUs uint64) {
	c.settles <- struct{}{}
	if len(c.settles) > mostOpenSettles/2 {
		timeoutUs = micros(crowdedSettle)
	}
	return c.settles, timeoutUs
}

func (p place) leave() { <-p }
