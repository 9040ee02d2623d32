package tensorlease

import (
	"maps"
	"slices"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// A Result is a model's answer. Read it with [Output] and [Result.Strings].
type Result struct {
	Model      string
	Version    string         // the version that ran
	RequestID  string         // from WithRequestID
	Outputs    Tensors        // one that the model left out is absent
	Parameters map[string]any // from the model: bool, int64, float64 or string

	lease *Lease               // that some outputs lie in
	views []string             // those in its host memory
	onGPU map[string]*pb.Slice // and the others
}

// Output returns the elements of an output, without copying them.
func Output[T Element](result *Result, name string) ([]T, error) {
	tensor, err := result.output(name)
	if err != nil {
		return nil, err
	}
	return valuesOf[T](name, tensor)
}

// Strings returns a copy of the elements of a [Bytes] output.
func (r *Result) Strings(name string) ([]string, error) {
	tensor, err := r.output(name)
	if err != nil {
		return nil, err
	}
	return stringsOf(name, tensor)
}

// output returns a tensor, and an error if its bytes are not there to be read.
func (r *Result) output(name string) (Tensor, error) {
	tensor, ok := r.Outputs[name]
	switch {
	case !ok:
		return tensor, unknownTensor("the result", "output", name, slices.Sorted(maps.Keys(r.Outputs)))
	case r.onGPU[name] != nil:
		return tensor, mismatch(name, "is in GPU memory: use Lease.Read, or the handle in Lease.Layout")
	case slices.Contains(r.views, name) && r.lease.isClosed():
		return tensor, closedError(ErrLeaseUnknown, "result's lease")
	case slices.Contains(r.views, name) && r.lease.latest.Load() != r:
		return tensor, failure(ErrInvalidRequest,
			"output %q was overwritten by its lease's next request. To keep one, use Lease.Read", name)
	}
	return tensor, nil
}

// newResult calls locate for the bytes of each output that lies in a lease.
func newResult(response *pb.InferResponse, locate func(name string, slice *pb.Slice) []byte) *Result {
	result := &Result{
		Model:     response.Model,
		Version:   response.Version,
		RequestID: response.Id,
		Outputs:   make(Tensors, len(response.Outputs)),
	}
	for _, output := range response.Outputs {
		data := output.GetData()
		if slice := output.GetSlice(); slice != nil {
			data = locate(output.Name, slice)
		}
		result.Outputs[output.Name] = Tensor{DataType(output.Datatype), output.Shape, data}
	}
	if len(response.Parameters) > 0 {
		result.Parameters = make(map[string]any, len(response.Parameters))
	}
	for name, parameter := range response.Parameters {
		result.Parameters[name] = parameterValue(parameter)
	}
	return result
}

// resultOf views the outputs that lie in the lease's host memory.
func (l *Lease) resultOf(response *pb.InferResponse) *Result {
	var views []string
	var onGPU map[string]*pb.Slice
	result := newResult(response, func(name string, slice *pb.Slice) []byte {
		part := slices.IndexFunc(l.regions, func(r *region) bool { return r.info.Id == slice.LeaseId })
		if l.mapped[part] != nil {
			views = append(views, name)
			return l.view(part, slice.Offset, slice.ByteSize)
		}
		if onGPU == nil {
			onGPU = map[string]*pb.Slice{}
		}
		onGPU[name] = slice
		return nil
	})
	result.lease, result.views, result.onGPU = l, views, onGPU
	return result
}

func parameterValue(parameter *pb.Parameter) any {
	switch value := parameter.GetValue().(type) {
	case *pb.Parameter_BoolValue:
		return value.BoolValue
	case *pb.Parameter_IntValue:
		return value.IntValue
	case *pb.Parameter_DoubleValue:
		return value.DoubleValue
	default:
		return parameter.GetStringValue()
	}
}
