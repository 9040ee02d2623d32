package tensorlease

// The daemon lets a connection's open calls hold 256 MiB, and number 32,768. If long calls used that
// up, the call that they depend on could never be sent. So they are queued here, which leaves room
// for calls that the daemon answers at once, such as Release.
//
// Each kind of call has its own places. So does each model, in case one hangs.

import (
	"context"
	"sync"
	"time"
)

// A callKind is a class of calls with its own limit.
type callKind int

const (
	requestCall   callKind = iota // the first step of a sequence too, which may wait for a slot
	streamCall                    // waits for its reader
	laterStepCall                 // of a sequence that has started
	waitingCall                   // for room, or for Triton to be ready
)

const (
	mostOpenRequests = 3072
	placeBytes       = 32 << 10 // a request takes another place for each, of its inline inputs
	mostOpenSettles  = 256
	// crowdedSettle is how long a Settle stays open before it makes way for others that are queued.
	crowdedSettle = 100 * time.Millisecond
)

type callLimit struct {
	shares  sync.Map      // a *share for each shareKey
	settles chan struct{} // has a token for each open Settle
}

type shareKey struct {
	kind  callKind
	model string
}

type share struct {
	taken chan struct{} // has a token for each place that is taken
	turn  chan struct{} // is full while a call takes its places, so that two cannot each hold a part
}

// A place is the right to have one call open.
type place struct {
	taken chan struct{}
	count int
}

func newCallLimit() *callLimit {
	return &callLimit{settles: make(chan struct{}, mostOpenSettles)}
}

// enter waits for a place.
func (c *callLimit) enter(ctx context.Context, key shareKey, inlineBytes int) (place, error) {
	found, ok := c.shares.Load(key)
	if !ok {
		found, _ = c.shares.LoadOrStore(key, &share{make(chan struct{}, mostOpenRequests), make(chan struct{}, 1)})
	}
	own := found.(*share)
	select {
	case own.turn <- struct{}{}:
		defer func() { <-own.turn }()
	case <-ctx.Done():
		return place{}, contextError(ctx)
	}
	held := place{taken: own.taken}
	for held.count < min(1+inlineBytes/placeBytes, mostOpenRequests) {
		select {
		case own.taken <- struct{}{}:
			held.count++
		case <-ctx.Done():
			held.leave()
			return place{}, contextError(ctx)
		}
	}
	return held, nil
}

// enterToSettle waits for a place. If the call must make way for others, it also gives its timeout.
func (c *callLimit) enterToSettle() (_ place, timeoutUs uint64) {
	c.settles <- struct{}{}
	if len(c.settles) > mostOpenSettles/2 {
		timeoutUs = micros(crowdedSettle)
	}
	return place{c.settles, 1}, timeoutUs
}

func (p place) leave() {
	for range p.count {
		<-p.taken
	}
}
