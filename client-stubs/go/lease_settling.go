package tensorlease

// This file keeps a lease writable while an abandoned request may still use its memory.
//
// When a request is abandoned, the lease's addresses get a private copy of its host memory, so the
// caller's slices go on working, and writes to GPU memory are kept aside. The next request waits
// for the abandoned one to settle, copies the inputs in, and maps the shared memory back.

import "context"

// Settle waits until no request can touch the lease's memory, and all writes have been copied in.
// Only code that accesses the memory through [Lease.Layout] needs it.
func (l *Lease) Settle(ctx context.Context) error {
	if err := l.beginTurn(ctx); err != nil {
		return err
	}
	defer l.endTurn()
	return l.settle(ctx)
}

// abandon notes that a request may touch the memory until settled is closed. It needs the turn.
func (l *Lease) abandon(settled <-chan struct{}) {
	l.settled = settled
	l.changeMappings(func(part int, r *region) error {
		err := r.window.Divert()
		if err == nil {
			copy(l.mapped[part][:l.plan.Parts[part].ByteSize], r.window.Bytes())
		}
		return err
	})
	l.diverted = true
}

func (l *Lease) isSettled() bool { return l.settled == nil || isClosed(l.settled) }

// awaitSettled needs the turn.
func (l *Lease) awaitSettled(ctx context.Context) error {
	if l.isSettled() {
		return nil
	}
	if _, _, err := receive(ctx, l.session.conn, l.settled, l.closed); err != nil {
		return err
	}
	return l.check()
}

// settle waits for what was abandoned, and copies in what was written since. It needs the turn.
func (l *Lease) settle(ctx context.Context) error {
	if err := l.awaitSettled(ctx); err != nil {
		return err
	}
	if l.diverted {
		l.diverted = false
		l.changeMappings(l.restoreMapping)
		if err := l.check(); err != nil {
			return err
		}
	}
	for room, data := range l.privateCopies {
		if err := l.upload(ctx, int(room.Part), room.Slice.Offset, data); err != nil {
			return err
		}
		delete(l.privateCopies, room)
	}
	return nil
}

func (l *Lease) restoreMapping(part int, r *region) error {
	for _, room := range l.plan.Inputs {
		if slice := room.Slice; slice != nil && int(room.Part) == part {
			copy(r.window.Bytes()[slice.Offset:], l.view(part, slice.Offset, slice.ByteSize))
		}
	}
	return r.window.Restore()
}

// changeMappings calls change for each host region of an open lease. One that fails is lost.
func (l *Lease) changeMappings(change func(part int, r *region) error) {
	l.mapping.Lock()
	defer l.mapping.Unlock()
	for part, r := range l.regions {
		if r.onGPU() || !r.window.IsOpen() || l.isClosed() {
			continue
		}
		r.noteRemapping(change(part, r))
	}
}

// upload copies data, which must not change afterwards, into GPU memory. It needs the turn.
func (l *Lease) upload(ctx context.Context, part int, offset uint64, data []byte) error {
	return l.noteFailure(l.regions[part].upload(ctx, offset, data, l.beginCopy()))
}

// beginCopy counts the lease as unsettled until the daemon has finished a copy.
func (l *Lease) beginCopy() (done func()) {
	settled := make(chan struct{})
	l.settled = settled
	return func() { close(settled) }
}
