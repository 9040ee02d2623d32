package tensorlease

import (
	"context"
	"iter"
	"slices"
	"sync/atomic"
	"time"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// A Model is a model in Triton. It is safe for concurrent use. Keep it, since it caches the model's
// description and the size of its outputs.
type Model struct {
	conn          *connection
	name, version string
	known         atomic.Pointer[description] // nil once a lease has shown it to be outdated
	plans         leasePlans
	outputRoom    atomic.Uint64 // the bytes that recent replies wanted
}

// ModelInfo describes a loaded model.
type ModelInfo struct {
	Name         string
	Versions     []string // those that are loaded
	Platform     string
	Inputs       []TensorSpec
	Outputs      []TensorSpec
	MaxBatchSize int    // 0 if the model does not batch
	Decoupled    bool   // it returns a stream of responses: use Model.Stream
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

func (m *Model) describe(ctx context.Context) (*pb.DescribeModelResponse, error) {
	request := &pb.DescribeModelRequest{Model: m.name, Version: m.version}
	response, err := ask(ctx, m.conn, nil, m.conn.stub.DescribeModel, request)
	if err == nil {
		m.known.Store(&description{response.Model, time.Now()})
	}
	return response, err
}

func tensorSpecs(wire []*pb.TensorSpec) []TensorSpec {
	specs := make([]TensorSpec, len(wire))
	for i, spec := range wire {
		specs[i] = TensorSpec{spec.Name, DataType(spec.Datatype), slices.Clone(spec.Shape), spec.Optional, spec.IsShapeTensor}
	}
	return specs
}

// Infer runs the model once. The caller may keep the outputs. Inputs of more than 4 KiB go through
// shared memory. So do large outputs, once an earlier response has shown their size. If there is no
// room, inputs of up to 63 MiB go in the request, and larger ones wait for the memory of this
// client's earlier requests.
func (m *Model) Infer(
	ctx context.Context, inputs Tensors, options ...InferOption,
) (result *Result, err error) {
	err = m.conn.withSession(ctx, func(session *session) (err error) {
		result, err = m.infer(ctx, session, inputs, options)
		return err
	})
	return result, err
}

func (m *Model) infer(
	ctx context.Context, session *session, inputs Tensors, options []InferOption,
) (_ *Result, err error) {
	builder, err := buildRequest(ctx, session, m, inputs, options, m.outputRoom.Load())
	if err != nil {
		return nil, err
	}
	defer func() { builder.close(err) }()
	response, err := session.infer(ctx, builder.request, builder.abandon)
	if err != nil {
		return nil, err
	}
	// The room shrinks slowly, so that one small reply does not send the next large one inline.
	m.outputRoom.Store(max(response.OutputRoomWanted, m.outputRoom.Load()/2))
	return newResult(response, builder.copyOutput), nil
}

// Stream runs a decoupled model, and iterates over its responses. Each range over the iterator
// sends the request. Leaving the loop or cancelling the context stops the model. If there is an
// error, it is yielded last.
func (m *Model) Stream(
	ctx context.Context, inputs Tensors, options ...InferOption,
) iter.Seq2[*Result, error] {
	return yieldParts(func(each func(*Result) bool) error {
		return m.conn.withSession(ctx, func(session *session) error {
			return m.stream(ctx, session, inputs, options, each)
		})
	})
}

func (m *Model) stream(
	ctx context.Context, session *session, inputs Tensors, options []InferOption, each func(*Result) bool,
) (err error) {
	builder, err := buildRequest(ctx, session, m, inputs, options, 0)
	if err != nil {
		return err
	}
	defer func() { builder.close(err) }()
	session.cache.setServesRequest(builder.region, false) // Its reader may be the one who waits.
	return session.stream(ctx, builder.request, builder.abandon, each)
}

// yieldParts turns a stream into an iterator. If the caller leaves the loop, no error is yielded.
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

// handOut prepares a lease for the caller, or closes it if that fails.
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
	plan, err := m.plan(ctx, settings)
	if err != nil {
		return nil, err
	}
	err = m.conn.withSession(ctx, func(session *session) (err error) {
		lease, err = newLease(ctx, session, m, plan, settings, spare)
		return err
	})
	return lease, err
}
