package tensorlease

import (
	"context"
	"slices"
	"sync"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// A Pool is a fixed number of leases of one layout, shared by goroutines. It replaces a lease if
// its memory was lost or the model was reloaded. It is safe for concurrent use.
type Pool struct {
	model    *Model
	settings *layoutSettings

	mu     sync.Mutex     // orders filling free with closing
	free   chan []*region // the memory of each lease that is closed and settled; nil if it has none
	closed chan struct{}
}

// Pool leases size layouts. The options are those of [Model.Lease].
func (m *Model) Pool(ctx context.Context, size int, options ...LayoutOption) (*Pool, error) {
	const largest = 1 << 16
	if size < 1 || size > largest {
		return nil, failure(ErrInvalidRequest, "a pool's size must be from 1 to %d, not %d", largest, size)
	}
	p := &Pool{
		model:    m,
		settings: layoutSettingsOf(options),
		free:     make(chan []*region, size),
		closed:   make(chan struct{}),
	}
	for range size {
		lease, err := m.lease(ctx, p.settings, nil)
		if err != nil {
			p.Close()
			return nil, err
		}
		p.put(lease.regions)
	}
	return p, nil
}

// Acquire waits for a lease that no caller and no request is using. [Lease.Close] gives it back.
// Its inputs have the layout's shapes, and it starts as zeros.
func (p *Pool) Acquire(ctx context.Context) (*Lease, error) {
	regions, ok, err := receive(ctx, p.model.conn, p.free, p.closed)
	if err != nil {
		return nil, err
	}
	if !ok {
		return nil, closedError(ErrLeaseUnknown, "pool")
	}
	lease, err := p.model.lease(ctx, p.settings, &regions)
	if err != nil {
		p.put(regions)
		return nil, err
	}
	lease.giveUp = func() { p.put(lease.regions) }
	return handOut(ctx, lease)
}

// Close releases the pool's memory. Acquired leases are released when they are closed. It always
// returns nil.
func (p *Pool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !isClosed(p.closed) {
		close(p.closed)
	}
	for {
		select {
		case regions := <-p.free:
			discard(regions)
		default:
			return nil
		}
	}
}

func (p *Pool) put(regions []*region) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if isClosed(p.closed) {
		discard(regions)
	} else {
		p.free <- regions
	}
}

// keepIfFit returns regions if they are sound and hold the layout, and otherwise releases them.
func keepIfFit(regions []*region, layout *pb.Layout) []*region {
	fits := slices.EqualFunc(regions, layout.Parts, func(r *region, part *pb.LayoutPart) bool {
		return r.check() == nil && r.info.ByteSize >= part.ByteSize
	})
	if fits {
		return regions
	}
	discard(regions)
	return nil
}

func discard(regions []*region) {
	for _, region := range regions {
		region.session.cache.discard(region)
	}
}
