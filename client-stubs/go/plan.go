package tensorlease

// This file remembers a model's description and layouts, so as not to ask for them each time.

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
	// mostInlineBytes is the size up to which a whole request is not worth a lease.
	mostInlineBytes = 4 << 10
)

// A description is a model as it was at some time.
type description struct {
	*pb.ModelInfo
	at    time.Time
	plans *plans // of this revision
}

type plans struct {
	mu     sync.Mutex
	bySpec map[string]*pb.Layout
}

func (p *plans) get(spec []byte) *pb.Layout {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.bySpec[string(spec)]
}

func (p *plans) put(spec []byte, layout *pb.Layout) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.bySpec == nil || len(p.bySpec) >= mostPlans {
		p.bySpec = map[string]*pb.Layout{}
	}
	p.bySpec[string(spec)] = layout
}

func (m *Model) describe(ctx context.Context) (*pb.DescribeModelResponse, error) {
	request := &pb.DescribeModelRequest{Model: m.name, Version: m.version}
	response, err := ask(ctx, m.link, nil, m.link.stub.DescribeModel, request)
	if err != nil {
		return nil, err
	}
	fresh := &description{response.Model, time.Now(), &plans{}}
	if old := m.known.Load(); old != nil && old.Revision == fresh.Revision {
		fresh.plans = old.plans
	}
	m.known.Store(fresh)
	return response, nil
}

// distrust makes the next lease ask for the model's description.
func (m *Model) distrust() {
	stale := *m.known.Load()
	stale.at = time.Time{}
	m.known.Store(&stale)
}

// withDescription makes an attempt, and a second if the first failed for what we had remembered.
func (m *Model) withDescription(ctx context.Context, attempt func(*description) error) error {
	used := m.known.Load()
	err := attempt(used)
	wasStale := refusedFor(err, ErrModelChanged, ErrLeaseLost)
	if !wasStale && !refusedFor(err, ErrTensorUnknown, ErrTensorMismatch) {
		return err
	}
	if _, err := m.describe(ctx); err != nil {
		return err
	}
	if fresh := m.known.Load(); wasStale || fresh.Revision != used.Revision {
		return attempt(fresh)
	}
	return err
}

// plan returns the daemon's layout for some settings. It is shared, and must not be changed.
func (m *Model) plan(
	ctx context.Context, known *description, settings *layoutSettings,
) (*pb.Layout, error) {
	spec := &pb.LayoutSpec{
		Model:     m.name,
		Version:   m.version,
		Tensors:   settings.bounds,
		Outputs:   settings.outputs,
		Placement: settings.placement,
	}
	key, err := proto.Marshal(spec)
	if err != nil {
		return nil, failure(ErrInvalidRequest, "cannot ask for this layout: %v", err)
	}
	if layout := known.plans.get(key); layout != nil {
		return layout, nil
	}
	response, err := ask(ctx, m.link, nil, m.link.stub.PlanLayout, &pb.PlanLayoutRequest{Layout: spec})
	if err != nil {
		return nil, err
	}
	if response.Layout.ModelRevision != known.Revision {
		return nil, failure(ErrModelChanged, "model %q has just been reloaded", m.name)
	}
	known.plans.put(key, response.Layout)
	return response.Layout, nil
}

// planFor returns a layout for these very inputs, so the caller's bounds are those of outputs.
func (m *Model) planFor(
	ctx context.Context, known *description, inputs Tensors, settings *layoutSettings, streamed bool,
) (*pb.Layout, error) {
	isBounded := len(settings.bounds) > len(settings.classes) || settings.placement != nil
	for _, bound := range settings.bounds {
		bound.IsOutput = true
	}
	for _, output := range known.Outputs {
		if streamed && (settings.outputs == nil || slices.Contains(settings.outputs, output.Name)) {
			settings.bound(output.Name, true).SendInline = true
		}
	}
	if err := known.boundInputs(inputs, settings); err != nil {
		return nil, err
	}
	layout, err := m.plan(ctx, known, settings)
	if err != nil || isBounded || layout.Parts[0].ByteSize > mostInlineBytes {
		return layout, err
	}
	return &pb.Layout{
		Inputs:        withoutRoom(layout.Inputs),
		Outputs:       withoutRoom(layout.Outputs),
		ModelRevision: layout.ModelRevision,
	}, nil
}

func (d *description) boundInputs(inputs Tensors, settings *layoutSettings) error {
	for name := range inputs {
		if _, err := find(d.Inputs, name, d.Name, "input"); err != nil {
			return err
		}
	}
	for _, spec := range d.Inputs {
		tensor, given := inputs[spec.Name]
		if !given && spec.Optional {
			continue
		}
		if !given {
			return mismatch(spec.Name, "is missing: model %q requires it", d.Name)
		}
		if err := checkInput(spec.Name, DataType(spec.Datatype), tensor); err != nil {
			return err
		}
		d.boundInput(settings.bound(spec.Name, false), spec, tensor)
	}
	return nil
}

// boundInput goes by batch size and size class, so that shapes that vary share a few layouts.
func (d *description) boundInput(bound *pb.TensorBound, spec *pb.TensorSpec, tensor Tensor) {
	bound.Shape = slices.Clone(tensor.Shape)
	isOpen := tensor.DataType == Bytes
	for axis := range min(len(bound.Shape), len(spec.Shape)) {
		isBatch := axis == 0 && d.MaxBatchSize > 0 && !spec.IsShapeTensor
		if spec.Shape[axis] < 0 && !isBatch {
			bound.Shape[axis], isOpen = min(bound.Shape[axis], 1), true
		}
	}
	if isOpen {
		bound.ByteSize = sizeClass(max(uint64(len(tensor.Data)), 256))
	}
}

func checkInput(name string, wanted DataType, tensor Tensor) error {
	if tensor.DataType != wanted {
		return mismatch(name, "is %v, but the model takes %v", tensor.DataType, wanted)
	}
	return tensor.checkSize(name)
}

func withoutRoom(tensors []*pb.LayoutTensor) []*pb.LayoutTensor {
	inline := make([]*pb.LayoutTensor, len(tensors))
	for i, tensor := range tensors {
		inline[i] = &pb.LayoutTensor{Name: tensor.Name, Datatype: tensor.Datatype, Shape: tensor.Shape}
	}
	return inline
}

// find returns the index of a named tensor, or an error that lists the names.
func find[T interface{ GetName() string }](tensors []T, name, model, kind string) (int, error) {
	if index := slices.IndexFunc(tensors, func(t T) bool { return t.GetName() == name }); index >= 0 {
		return index, nil
	}
	names := make([]string, len(tensors))
	for i, tensor := range tensors {
		names[i] = tensor.GetName()
	}
	return 0, unknownTensor(fmt.Sprintf("model %q", model), kind, name, names)
}
