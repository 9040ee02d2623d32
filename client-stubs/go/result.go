package tensorlease

import (
	"bytes"
	"context"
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

// inlineResult leaves the outputs that lie in leases without their bytes.
func inlineResult(response *pb.InferResponse) *Result {
	result := &Result{
		Model:     response.Model,
		Version:   response.Version,
		RequestID: response.Id,
		Outputs:   make(Tensors, len(response.Outputs)),
	}
	for _, output := range response.Outputs {
		result.Outputs[output.Name] = Tensor{DataType(output.Datatype), output.Shape, output.GetData()}
	}
	if len(response.Parameters) > 0 {
		result.Parameters = make(map[string]any, len(response.Parameters))
	}
	for name, parameter := range response.Parameters {
		result.Parameters[name] = parameterValue(parameter)
	}
	return result
}

// newResult views the outputs that lie in the lease. It copies those for which the daemon made
// new leases, and releases these.
func newResult(lease *Lease, response *pb.InferResponse) (*Result, *Error) {
	defer func() {
		for _, made := range response.Leases {
			lease.session.release(made.Id)
		}
	}()
	result := inlineResult(response)
	result.lease = lease
	for _, output := range response.Outputs {
		if slice := output.GetSlice(); slice != nil {
			if err := result.locate(output.Name, slice, response.Leases); err != nil {
				return nil, err
			}
		}
	}
	return result, nil
}

func (r *Result) locate(name string, slice *pb.Slice, made []*pb.LeaseInfo) (err *Error) {
	tensor := r.Outputs[name]
	part := slices.IndexFunc(r.lease.regions, func(own *region) bool { return own.info.Id == slice.LeaseId })
	switch {
	case part < 0:
		index := slices.IndexFunc(made, func(info *pb.LeaseInfo) bool { return info.Id == slice.LeaseId })
		tensor.Data, err = readOnce(made[index], slice)
	case r.lease.mapped[part] != nil:
		tensor.Data = r.lease.view(part, slice.Offset, slice.ByteSize)
		r.views = append(r.views, name)
	case r.onGPU == nil:
		r.onGPU = map[string]*pb.Slice{name: slice}
	default:
		r.onGPU[name] = slice
	}
	r.Outputs[name] = tensor
	return err
}

// keep copies the outputs out of the lease, so that they outlive it.
func (r *Result) keep(ctx context.Context) error {
	for _, name := range r.views {
		tensor := r.Outputs[name]
		tensor.Data = bytes.Clone(tensor.Data)
		r.Outputs[name] = tensor
	}
	for name := range r.onGPU {
		tensor, err := r.lease.Read(ctx, name)
		if err != nil {
			return asError(err).after(OutcomeRan)
		}
		r.Outputs[name] = tensor
	}
	r.lease, r.views, r.onGPU = nil, nil, nil
	return nil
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
