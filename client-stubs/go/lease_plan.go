package tensorlease

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

const (
	mostPlans = 1024
	planLife  = time.Second
)

// A leasePlan is the daemon's layout for a model's lease. It is shared, and never changes.
type leasePlan struct {
	*pb.Layout
	model *pb.ModelInfo
	split bool
}

// A description is a model as it was at some time.
type description struct {
	*pb.ModelInfo
	at time.Time
}

// leasePlans remembers a model's plans, so that a lease from the cache costs no call.
type leasePlans struct {
	mu     sync.Mutex
	bySpec map[string]*leasePlan
}

func (p *leasePlans) get(spec []byte) *leasePlan {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.bySpec[string(spec)]
}

func (p *leasePlans) put(spec []byte, plan *leasePlan) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.bySpec == nil || len(p.bySpec) >= mostPlans {
		p.bySpec = map[string]*leasePlan{}
	}
	p.bySpec[string(spec)] = plan
}

// recentInfo returns a description that is at most a second old. Errors alone would not reveal a
// reload, since a caller whose inputs do not fit the old layout sends no request.
func (m *Model) recentInfo(ctx context.Context) (*pb.ModelInfo, error) {
	if known := m.known.Load(); known != nil && time.Since(known.at) < planLife {
		return known.ModelInfo, nil
	}
	response, err := m.describe(ctx)
	return response.GetModel(), err
}

func (m *Model) plan(ctx context.Context, settings *layoutSettings) (*leasePlan, error) {
	spec := &pb.LayoutSpec{
		Model:     m.name,
		Version:   m.version,
		Tensors:   settings.bounds,
		Outputs:   settings.outputs,
		Placement: settings.placement,
		Split:     settings.split,
	}
	key, err := proto.Marshal(spec)
	if err != nil {
		return nil, failure(ErrInvalidRequest, "cannot ask for this layout: %v", err)
	}
	if plan := m.plans.get(key); plan != nil {
		if info, err := m.recentInfo(ctx); err != nil || info.Revision == plan.ModelRevision {
			return plan, err
		}
	}
	// This refreshes the daemon's description of the model, which PlanLayout does not.
	described, err := m.describe(ctx)
	if err != nil {
		return nil, err
	}
	response, err := ask(ctx, m.conn, nil, m.conn.stub.PlanLayout, &pb.PlanLayoutRequest{Layout: spec})
	if err != nil {
		return nil, err
	}
	plan := &leasePlan{response.Layout, described.Model, settings.split}
	m.plans.put(key, plan)
	return plan, nil
}

// checkRoom refuses an input that takes more bytes than its room has.
func (p *leasePlan) checkRoom(room *pb.LayoutTensor, shape []int64, size int) error {
	if room.Slice == nil || uint64(size) <= room.Slice.ByteSize {
		return nil
	}
	return mismatch(room.Name, "of shape %s needs %d bytes, but the lease has room for %d. %s",
		formatShape(shape), size, room.Slice.ByteSize, p.adviceFor(shape))
}

func (p *leasePlan) adviceFor(shape []int64) string {
	most := int64(p.model.MaxBatchSize)
	if p.model.Stateful {
		most = min(most, 1)
	}
	switch {
	case p.split || most == 0 || len(shape) == 0 || shape[0] <= most:
		return "Lease with a larger WithShape or WithByteSize"
	case p.model.Stateful || p.model.Decoupled:
		return fmt.Sprintf("The model takes a batch of at most %d", most)
	}
	return fmt.Sprintf("The model's max_batch_size is %d, so lease with a larger WithShape and "+
		"WithSplitLayout, which has the daemon split the rows into batches", most)
}

type named interface{ GetName() string }

// find returns the index of a named tensor, or an error that lists the names.
func find[T named](tensors []T, name, model, kind string) (int, error) {
	if index := slices.IndexFunc(tensors, func(t T) bool { return t.GetName() == name }); index >= 0 {
		return index, nil
	}
	return 0, unknownTensor(fmt.Sprintf("model %q", model), kind, name, namesOf(tensors))
}

func namesOf[T named](tensors []T) []string {
	names := make([]string, len(tensors))
	for i, tensor := range tensors {
		names[i] = tensor.GetName()
	}
	return names
}
