package tensorlease

import (
	"slices"
	"time"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// An InferOption is a [RequestOption] or a [LayoutOption]. Those that give a tensor's size or its
// kind of memory matter only to a lease.
type InferOption interface {
	addTo(*inferSettings)
}

type inferSettings struct {
	layout  layoutSettings
	request []RequestOption
}

// A RequestOption sets a field of one request.
type RequestOption func(*pb.InferRequest)

func (o RequestOption) addTo(s *inferSettings) { s.request = append(s.request, o) }

// WithRequestID sets Triton's request id, for its logs and traces. The result echoes it.
func WithRequestID(id string) RequestOption {
	return func(r *pb.InferRequest) { r.Id = id }
}

// WithPriority sets Triton's priority level. 1 is the highest.
func WithPriority(level uint64) RequestOption {
	return func(r *pb.InferRequest) { r.Priority = level }
}

// WithQueueTimeout bounds the wait in the daemon's queue, and in Triton's if the model allows.
func WithQueueTimeout(timeout time.Duration) RequestOption {
	return func(r *pb.InferRequest) { r.QueueTimeoutUs = micros(timeout) }
}

// WithTraceContext passes a W3C trace context to Triton.
func WithTraceContext(traceparent, tracestate string) RequestOption {
	return func(r *pb.InferRequest) { r.Traceparent, r.Tracestate = traceparent, tracestate }
}

// WithParameter passes a parameter to the model.
func WithParameter[T bool | int | int64 | float64 | string](name string, value T) RequestOption {
	parameter := &pb.Parameter{}
	switch value := any(value).(type) {
	case bool:
		parameter.Value = &pb.Parameter_BoolValue{BoolValue: value}
	case int:
		parameter.Value = &pb.Parameter_IntValue{IntValue: int64(value)}
	case int64:
		parameter.Value = &pb.Parameter_IntValue{IntValue: value}
	case float64:
		parameter.Value = &pb.Parameter_DoubleValue{DoubleValue: value}
	case string:
		parameter.Value = &pb.Parameter_StringValue{StringValue: value}
	}
	return func(r *pb.InferRequest) {
		if r.Parameters == nil {
			r.Parameters = map[string]*pb.Parameter{}
		}
		r.Parameters[name] = parameter
	}
}

// WithHeader sends an HTTP or gRPC header to Triton. The daemon refuses a name that it or the
// protocols use themselves, and a value that is not printable ASCII.
func WithHeader(name, value string) RequestOption {
	return func(r *pb.InferRequest) {
		if r.Headers == nil {
			r.Headers = map[string]string{}
		}
		r.Headers[name] = value
	}
}

// WithSplit lets a request have any number of rows, which must be independent of each other. The
// daemon sends them as concurrent batches of the model's max_batch_size, and joins the outputs in
// order. No rows give empty outputs. Stateful and decoupled models refuse it.
func WithSplit() RequestOption {
	return func(r *pb.InferRequest) { r.Split = true }
}

// A LayoutOption says what a lease must hold, or where.
type LayoutOption func(*layoutSettings)

func (o LayoutOption) addTo(s *inferSettings) { o(&s.layout) }

type layoutSettings struct {
	bounds    []*pb.TensorBound
	outputs   []string
	classes   map[string]uint32
	placement *pb.Placement
	wait      time.Duration
	split     bool
}

func layoutSettingsOf(options []LayoutOption) *layoutSettings {
	settings := &layoutSettings{}
	for _, option := range options {
		option(settings)
	}
	return settings
}

func (s *layoutSettings) bound(name string, isOutput bool) *pb.TensorBound {
	for _, bound := range s.bounds {
		if bound.Name == name && bound.IsOutput == isOutput {
			return bound
		}
	}
	bound := &pb.TensorBound{Name: name, IsOutput: isOutput}
	s.bounds = append(s.bounds, bound)
	return bound
}

// WithShape gives the largest shape of a tensor that has variable dimensions. Naming an optional
// input includes it. An output of variable size is copied unless it has such a bound.
func WithShape(name string, shape ...int64) LayoutOption {
	return func(s *layoutSettings) { s.bound(name, false).Shape = slices.Clone(shape) }
}

// WithByteSize sets the room for an output, or for strings. Each string takes its length plus 4.
func WithByteSize(name string, size uint64) LayoutOption {
	return func(s *layoutSettings) { s.bound(name, false).ByteSize = size }
}

// WithSplitLayout lets a lease have more rows than the model's max_batch_size. Each of its requests
// is made [WithSplit].
func WithSplitLayout() LayoutOption {
	return func(s *layoutSettings) { s.split = true }
}

// WithOutputs asks for only these outputs.
func WithOutputs(names ...string) LayoutOption {
	return func(s *layoutSettings) { s.outputs = append(s.outputs, names...) }
}

// WithClassification replaces an output by its top classes, as strings "score:index:label".
func WithClassification(name string, classes uint32) LayoutOption {
	return func(s *layoutSettings) {
		if s.classes == nil {
			s.classes = map[string]uint32{}
		}
		s.classes[name] = classes
		s.bound(name, true).SendInline = true
	}
}

// A Memory is a kind of memory.
type Memory pb.MemoryKind

// The kinds of memory.
const (
	HostMemory = Memory(pb.MemoryKind_MEMORY_KIND_HOST)
	CUDAMemory = Memory(pb.MemoryKind_MEMORY_KIND_CUDA)
	AutoMemory = Memory(pb.MemoryKind_MEMORY_KIND_AUTO) // CUDA if it can be shared, else host
)

// WithMemory says where the tensors lie. device is a GPU's UUID, or empty for the first.
func WithMemory(memory Memory, device string) LayoutOption {
	return func(s *layoutSettings) {
		s.placement = &pb.Placement{Memory: pb.MemoryKind(memory), Device: device}
	}
}

// WithWaitForRoom waits that long for free memory, instead of failing at once.
func WithWaitForRoom(wait time.Duration) LayoutOption {
	return func(s *layoutSettings) { s.wait = wait }
}

// micros never gives 0, which on the wire means no limit.
func micros(duration time.Duration) uint64 { return uint64(max(duration.Microseconds(), 1)) }
