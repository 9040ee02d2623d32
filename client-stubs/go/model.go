package tensorlease

import (
	"context"
	"iter"
	"slices"
	"sync/atomic"
	"time"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// A Model is a model in Triton. It is safe for concurrent use, and worth keeping: it remembers
// what the daemon has said about it.
type Model struct {
	link          *link
	name, version string
	known         atomic.Pointer[description]
}

// ModelInfo describes a loaded model.
type ModelInfo struct {
	Name         string
	Versions     []string // those that are loaded
	Platform     string
	Inputs       []TensorSpec
	Outputs      []TensorSpec
	MaxBatchSize int    // 0 if the model does not batch
	Decoupled    bool   // it answers any number of times: use Model.Stream
	Stateful     bool   // it takes only steps of a Model.Sequence
	ConfigJSON   string // its whole configuration
}

// A TensorSpec describes an input or an output of a model.
type TensorSpec struct {
	Name          string
	DataType      DataType
	Shape         []int64 // with the batch dimension; open dimensions are -1
	Optional      bool
	IsShapeTensor bool
}

// Describe returns the model as it is now.
func (m *Model) Describe(ctx context.Context) (*ModelInfo, error) {
	response, err := m.describe(ctx)
	if err != nil {
		return nil, err
	}
	model := response.Model
	return &ModelInfo{
		Name:         model.Name,
		Versions:     slices.Clone(model.Versions),
		Platform:     model.Platform,
		Inputs:       tensorSpecs(model.Inputs),
		Outputs:      tensorSpecs(model.Outputs),
		MaxBatchSize: int(model.MaxBatchSize),
		Decoupled:    model.Decoupled,
		Stateful:     model.Stateful,
		ConfigJSON:   response.ConfigJson,
	}, nil
}

func tensorSpecs(wire []*pb.TensorSpec) []TensorSpec {
	specs := make([]TensorSpec, len(wire))
	for i, spec := range wire {
		specs[i] = TensorSpec{spec.Name, DataType(spec.Datatype), slices.Clone(spec.Shape), spec.Optional, spec.IsShapeTensor}
	}
	return specs
}

// Infer runs the model once. The outputs are the caller's for good. All but tiny tensors go
// through shared memory, and a model that was reloaded with other tensors is noticed.
func (m *Model) Infer(
	ctx context.Context, inputs Tensors, options ...InferOption,
) (result *Result, err error) {
	err = m.stage(ctx, inputs, options, false, func(lease *Lease, options []RequestOption) (err error) {
		if result, err = lease.Infer(ctx, options...); err == nil {
			err = result.keep(ctx)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return result, nil
}

// Stream runs a decoupled model, which answers any number of times. Each range over it sends the
// request, and leaving the loop or cancelling the context stops the model. An error is the last
// thing yielded.
func (m *Model) Stream(
	ctx context.Context, inputs Tensors, options ...InferOption,
) iter.Seq2[*Result, error] {
	return yieldParts(func(each func(*Result) bool) error { return m.stream(ctx, inputs, options, each) })
}

func (m *Model) stream(
	ctx context.Context, inputs Tensors, options []InferOption, each func(*Result) bool,
) error {
	return m.stage(ctx, inputs, options, true, func(lease *Lease, options []RequestOption) error {
		return lease.stream(ctx, options, each)
	})
}

// yieldParts makes an iterator of a stream, whose error goes unsaid if the loop was left.
func yieldParts(run func(each func(*Result) bool) error) iter.Seq2[*Result, error] {
	return func(yield func(*Result, error) bool) {
		wanted := true
		err := run(func(part *Result) bool {
			wanted = yield(part, nil)
			return wanted
		})
		if err != nil && wanted {
			yield(nil, err)
		}
	}
}

// Lease returns memory for the largest request that will be made, to fill and run in place.
// It starts as zeros.
func (m *Model) Lease(ctx context.Context, options ...LayoutOption) (*Lease, error) {
	lease, err := m.lease(ctx, layoutSettingsOf(options), nil)
	if err != nil {
		return nil, err
	}
	return handOut(ctx, lease)
}

// handOut makes a lease fit for the caller, or closes it.
func handOut(ctx context.Context, lease *Lease) (*Lease, error) {
	if err := lease.zero(ctx); err != nil {
		lease.Close()
		return nil, err
	}
	return lease, nil
}

// lease lays out a request, in the spare regions if they fit.
func (m *Model) lease(
	ctx context.Context, settings *layoutSettings, spare *[]*region,
) (lease *Lease, err error) {
	// A caller who finds a lease unfit sends nothing, so no error would tell us of a reload.
	if time.Since(m.known.Load().at) > time.Second {
		if _, err := m.describe(ctx); err != nil {
			return nil, err
		}
	}
	err = m.withDescription(ctx, func(known *description) error {
		layout, err := m.plan(ctx, known, settings)
		if err == nil {
			lease, err = newLease(ctx, m, layout, settings, spare)
		}
		return err
	})
	return lease, err
}

// stage copies inputs into a lease that lasts for one use.
func (m *Model) stage(
	ctx context.Context, inputs Tensors, options []InferOption, streamed bool, use func(*Lease, []RequestOption) error,
) error {
	return m.withDescription(ctx, func(known *description) error {
		var settings inferSettings
		for _, option := range options {
			option.addTo(&settings)
		}
		layout, err := m.planFor(ctx, known, inputs, &settings.layout, streamed)
		if err != nil {
			return err
		}
		lease, err := newLease(ctx, m, layout, &settings.layout, nil)
		if err != nil {
			return err
		}
		lease.private = true
		lease.markUsed()
		defer lease.Close()
		for name, tensor := range inputs {
			if err := lease.Write(ctx, name, tensor); err != nil {
				return err
			}
		}
		return use(lease, settings.request)
	})
}
