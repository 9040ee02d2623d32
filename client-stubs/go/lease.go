package tensorlease

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// A Lease is the shared memory for one request to a model, to fill and run any number of times.
// It is for one goroutine at a time, though any may close it.
//
// After a timeout or a cancellation, Triton may still use the memory. You can keep writing: until
// the next request, all the lease's slices point to a private copy. The next request waits for the
// abandoned one, within its own deadline, and then copies the inputs in.
type Lease struct {
	model   *Model
	session *session
	plan    *leasePlan
	regions []*region // one for each part of the layout
	mapped  [][]byte  // their bytes at the addresses that are this lease's; nil on a GPU
	giveUp  func()    // passes the regions on

	inputs  []*pb.Tensor // in the layout's order; nil if left out
	outputs []*pb.RequestedOutput
	latest  atomic.Pointer[Result]

	settled       <-chan struct{}             // closed once the latest abandoned request or copy is over; or nil
	diverted      bool                        // mapped is a private copy
	privateCopies map[*pb.LayoutTensor][]byte // inputs that have yet to be copied to the GPU
	mapping       sync.Mutex                  // orders changes to the regions' mappings with Close

	turn      chan struct{} // holds a token unless a method is running
	closed    chan struct{}
	closeOnce sync.Once
}

// newLease takes a region for each part of a layout: the spare ones if they fit, or else others.
func newLease(
	ctx context.Context, session *session, model *Model, plan *leasePlan, settings *layoutSettings, spare *[]*region,
) (*Lease, error) {
	l := &Lease{
		model:   model,
		session: session,
		plan:    plan,
		turn:    make(chan struct{}, 1),
		closed:  make(chan struct{}),
	}
	l.giveUp = l.cacheRegions
	if spare != nil {
		l.regions, *spare = keepIfFit(*spare, plan.Layout), nil
	}
	for _, part := range plan.Parts[len(l.regions):] {
		region, err := session.cache.take(ctx, part, settings.wait)
		if err != nil {
			l.cacheRegions()
			return nil, err
		}
		l.regions = append(l.regions, region)
	}
	l.layOut(settings.classes)
	l.endTurn()
	return l, nil
}

// zero wipes what earlier users left in the lease, before it is handed to the next.
func (l *Lease) zero(ctx context.Context) error {
	for part, region := range l.regions {
		if !region.onGPU() {
			clear(l.mapped[part][:region.used])
		} else if region.used > 0 {
			if err := l.upload(ctx, part, 0, make([]byte, region.used)); err != nil {
				return err
			}
		}
		region.used = l.plan.Parts[part].ByteSize
	}
	return nil
}

func (l *Lease) layOut(classes map[string]uint32) {
	l.mapped = make([][]byte, len(l.regions))
	for part, region := range l.regions {
		if !region.onGPU() {
			l.mapped[part] = region.window.Bytes()
		}
	}
	l.inputs = make([]*pb.Tensor, len(l.plan.Inputs))
	for index, input := range l.plan.Inputs {
		if input.Slice != nil && DataType(input.Datatype) != Bytes {
			l.setInput(index, input.Shape, nil)
		}
	}
	for _, output := range l.plan.Outputs {
		l.outputs = append(l.outputs, &pb.RequestedOutput{
			Name:           output.Name,
			Slice:          l.sliceOf(output),
			Classification: classes[output.Name],
		})
	}
}

// Infer runs the model on what the lease holds. Outputs that have room in the lease are views of
// it: the next request overwrites them, and Close zeroes them.
func (l *Lease) Infer(ctx context.Context, options ...RequestOption) (*Result, error) {
	if err := l.beginTurn(ctx); err != nil {
		return nil, err
	}
	defer l.endTurn()
	if err := l.settle(ctx); err != nil {
		return nil, err
	}
	l.latest.Store(nil)
	response, err := l.session.infer(ctx, l.request(options), l.abandon)
	if err != nil {
		return nil, l.noteFailure(err)
	}
	if l.isClosed() {
		return nil, closedError(ErrLeaseUnknown, "lease").after(OutcomeRan)
	}
	result := l.resultOf(response)
	l.latest.Store(result)
	return result, nil
}

// Close gives the lease back, to its pool if it came from one, and turns its slices into zeroed,
// private memory. Close your CUDA handles first. It does not wait, and always returns nil.
func (l *Lease) Close() error {
	l.closeOnce.Do(func() {
		close(l.closed)
		l.mapping.Lock()
		for _, region := range l.regions {
			region.detachSlices()
		}
		l.mapping.Unlock()
		select {
		case <-l.turn:
			if l.isSettled() {
				l.giveUp()
			} else {
				go l.giveUpOnceSettled()
			}
		default:
			go func() {
				<-l.turn
				l.giveUpOnceSettled()
			}()
		}
	})
	return nil
}

func (l *Lease) giveUpOnceSettled() {
	if l.settled != nil {
		<-l.settled
	}
	l.giveUp()
}

func (l *Lease) cacheRegions() {
	for _, region := range l.regions {
		l.session.cache.put(region)
	}
}

func (l *Lease) request(options []RequestOption) *pb.InferRequest {
	request := &pb.InferRequest{
		Model:         l.model.name,
		Version:       l.model.version,
		ModelRevision: l.plan.ModelRevision,
		Inputs:        l.inputs,
		Outputs:       l.outputs,
		Split:         l.plan.split,
	}
	if slices.Contains(l.inputs, nil) {
		request.Inputs = slices.DeleteFunc(slices.Clone(l.inputs), func(t *pb.Tensor) bool { return t == nil })
	}
	for _, option := range options {
		option(request)
	}
	return request
}

// noteFailure stops a stale plan or a lost region from being used again.
func (l *Lease) noteFailure(err error) error {
	if errors.Is(err, ErrModelChanged) {
		l.model.known.Store(nil)
	}
	for _, region := range l.regions {
		region.noteFailure(err)
	}
	return err
}

func (l *Lease) beginTurn(ctx context.Context) error {
	if err := l.check(); err != nil {
		return err
	}
	_, taken, err := receive(ctx, l.session.conn, l.turn, l.closed)
	if err == nil {
		err = l.check()
	}
	if err != nil && taken {
		l.endTurn()
	}
	return err
}

func (l *Lease) endTurn() { l.turn <- struct{}{} }

func (l *Lease) check() error {
	if l.isClosed() {
		return closedError(ErrLeaseUnknown, "lease")
	}
	for _, region := range l.regions {
		if err := region.check(); err != nil {
			return err
		}
	}
	return nil
}

func (l *Lease) isClosed() bool { return isClosed(l.closed) }

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
