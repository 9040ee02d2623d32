package tensorlease

// This file has the functions that read and write a lease's tensors.

import (
	"bytes"
	"context"
	"slices"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// Input returns an input of a lease, to write to. It is the memory that Triton reads.
func Input[T Element](ctx context.Context, lease *Lease, name string) ([]T, error) {
	tensor, err := lease.Input(ctx, name)
	if err != nil {
		return nil, err
	}
	return valuesOf[T](name, tensor)
}

// Input is like the function [Input], but gives the raw bytes, with their type and shape.
func (l *Lease) Input(ctx context.Context, name string) (Tensor, error) {
	if err := l.beginTurn(ctx); err != nil {
		return Tensor{}, err
	}
	defer l.endTurn()
	index, err := l.findSizedInput(name)
	if err != nil {
		return Tensor{}, err
	}
	room, input := l.plan.Inputs[index], l.inputs[index]
	if l.mapped[room.Part] == nil {
		return Tensor{}, mismatch(name, "is in GPU memory: use Lease.Write, or the handle in Lease.Layout")
	}
	dataType := DataType(room.Datatype)
	size, _ := product(dataType.Size(), input.Shape)
	data := l.view(int(room.Part), room.Slice.Offset, uint64(size))
	return Tensor{dataType, slices.Clone(input.Shape), data}, nil
}

// Reshape gives an input any shape that fits its room, with no call to the daemon. Tensors are
// packed, so call [Input] again.
func (l *Lease) Reshape(ctx context.Context, name string, shape ...int64) error {
	if err := l.beginTurn(ctx); err != nil {
		return err
	}
	defer l.endTurn()
	index, err := l.findSizedInput(name)
	if err != nil {
		return err
	}
	room := l.plan.Inputs[index]
	size, err := byteSize(name, DataType(room.Datatype), shape)
	if err != nil {
		return err
	}
	if err := l.plan.checkRoom(room, shape, size); err != nil {
		return err
	}
	l.setInput(index, shape, nil)
	return nil
}

// Write copies a tensor into the lease, with its shape. This is how to set strings, and inputs in
// GPU memory. An input stays as it is until it is next written. The tensor may lie in the lease.
func (l *Lease) Write(ctx context.Context, name string, tensor Tensor) error {
	if err := l.beginTurn(ctx); err != nil {
		return err
	}
	defer l.endTurn()
	room, err := l.admit(name, tensor)
	switch {
	case err != nil, room.Slice == nil:
		return err
	case l.mapped[room.Part] != nil:
		copy(l.mapped[room.Part][room.Slice.Offset:], tensor.Data)
		return nil
	}
	if l.privateCopies == nil {
		l.privateCopies = map[*pb.LayoutTensor][]byte{}
	}
	l.privateCopies[room] = bytes.Clone(tensor.Data)
	if !l.isSettled() {
		return nil
	}
	return l.settle(ctx)
}

// Read returns a copy of an output of the latest result, from host or GPU memory.
func (l *Lease) Read(ctx context.Context, name string) (Tensor, error) {
	if err := l.beginTurn(ctx); err != nil {
		return Tensor{}, err
	}
	defer l.endTurn()
	result := l.latest.Load()
	if result == nil {
		return Tensor{}, failure(ErrInvalidRequest, "cannot read %q before Infer has succeeded", name)
	}
	tensor, err := result.output(name)
	if slice := result.onGPU[name]; slice != nil {
		if err = l.awaitSettled(ctx); err == nil {
			tensor.Data, err = l.session.download(ctx, slice, l.beginCopy())
		}
		if err != nil {
			return Tensor{}, asError(l.noteFailure(err)).after(OutcomeRan)
		}
	} else {
		tensor.Data = bytes.Clone(tensor.Data)
	}
	if err != nil {
		return Tensor{}, err
	}
	if l.isClosed() { // what was copied may be zeros
		return Tensor{}, closedError(ErrLeaseUnknown, "lease")
	}
	return tensor, nil
}

// A Layout says where a lease's tensors lie. One without room, which travels inline, is absent.
type Layout struct {
	Inputs, Outputs map[string]Location
}

// A Location is the room for one tensor, within a region.
type Location struct {
	Offset, ByteSize uint64

	Memory Memory // HostMemory or CUDAMemory
	Path   string // of the region's file, for host memory
	Device string // the GPU's UUID
	// CUDAHandle is the 64 bytes of the region's CUipcMemHandle. Open each handle once, finish your
	// work on the memory before Lease.Infer, and close the handle before the lease. After a request
	// that failed, call Lease.Settle before doing more.
	CUDAHandle     []byte
	FallbackReason string // why AutoMemory gave host memory, if it did
}

// Layout returns where the tensors are, for code that accesses the memory directly.
func (l *Lease) Layout() Layout {
	return Layout{l.locations(l.plan.Inputs), l.locations(l.plan.Outputs)}
}

func (l *Lease) locations(tensors []*pb.LayoutTensor) map[string]Location {
	locations := map[string]Location{}
	for _, tensor := range tensors {
		if tensor.Slice == nil {
			continue
		}
		region := l.regions[tensor.Part].info
		locations[tensor.Name] = Location{
			Offset:         tensor.Slice.Offset,
			ByteSize:       tensor.Slice.ByteSize,
			Memory:         Memory(region.Memory),
			Path:           region.Path,
			Device:         region.Device,
			CUDAHandle:     bytes.Clone(region.CudaIpcHandle),
			FallbackReason: region.FallbackReason,
		}
	}
	return locations
}

// admit checks a tensor, makes it part of the request, and returns the room for its bytes.
func (l *Lease) admit(name string, tensor Tensor) (*pb.LayoutTensor, error) {
	index, err := l.findInput(name)
	if err != nil {
		return nil, err
	}
	room := l.plan.Inputs[index]
	if wanted := DataType(room.Datatype); tensor.DataType != wanted {
		return nil, mismatch(name, "is %v, but the model takes %v", tensor.DataType, wanted)
	}
	if err := tensor.checkSize(name); err != nil {
		return nil, err
	}
	if err := l.plan.checkRoom(room, tensor.Shape, len(tensor.Data)); err != nil {
		return nil, err
	}
	l.setInput(index, tensor.Shape, tensor.Data)
	return room, nil
}

// setInput keeps data only if the input has no room.
func (l *Lease) setInput(index int, shape []int64, data []byte) {
	room := l.plan.Inputs[index]
	input := &pb.Tensor{Name: room.Name, Datatype: room.Datatype, Shape: slices.Clone(shape)}
	if room.Slice != nil {
		input.Content = &pb.Tensor_Slice{Slice: l.sliceOf(room)}
	} else {
		input.Content = &pb.Tensor_Data{Data: bytes.Clone(data)}
	}
	l.inputs[index] = input
}

func (l *Lease) findInput(name string) (int, error) {
	index, err := find(l.plan.Inputs, name, l.model.name, "input")
	if err == nil {
		return index, nil
	}
	if _, err := find(l.plan.model.Inputs, name, l.model.name, "input"); err != nil {
		return 0, err
	}
	return 0, mismatch(name, "is not in this lease: include an optional input with WithShape")
}

// findSizedInput finds an input whose shape says where each of its elements lies.
func (l *Lease) findSizedInput(name string) (int, error) {
	index, err := l.findInput(name)
	if err != nil {
		return 0, err
	}
	if room := l.plan.Inputs[index]; room.Slice == nil || DataType(room.Datatype) == Bytes {
		return 0, mismatch(name, "holds strings or has no room in the lease: set it with Lease.Write")
	}
	return index, nil
}

// sliceOf returns a tensor's room in this lease, or nil if it travels inline.
func (l *Lease) sliceOf(tensor *pb.LayoutTensor) *pb.Slice {
	if tensor.Slice == nil {
		return nil
	}
	id := l.regions[tensor.Part].info.Id
	return &pb.Slice{LeaseId: id, Offset: tensor.Slice.Offset, ByteSize: tensor.Slice.ByteSize}
}

// view has no spare capacity, so that append cannot reach the next tensor.
func (l *Lease) view(part int, offset, size uint64) []byte {
	return l.mapped[part][offset : offset+size : offset+size]
}
