package tensorlease

import (
	"bytes"
	"context"
	"maps"
	"slices"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

const (
	// inlineBytes is the total size up to which a request's inputs, or its outputs, are sent
	// inline.
	inlineBytes = 4096
	// mostInlineBytes of inputs go inline if they get no lease. The daemon takes requests of 64 MiB.
	mostInlineBytes = 63 << 20
	alignment       = 64
)

// A requestBuilder makes the request of one plain inference, and holds its memory until that has
// settled. The inputs lie first in the region, and the room for the outputs follows.
type requestBuilder struct {
	session *session
	request *pb.InferRequest
	region  *region         // nil if everything travels inline
	end     uint64          // of what has been placed in the region
	settled <-chan struct{} // nil unless the request was abandoned
}

// buildRequest also leases outputRoom bytes for the outputs, if they are large and memory allows.
func buildRequest(
	ctx context.Context, session *session, model *Model, inputs Tensors, options []InferOption, outputRoom uint64,
) (*requestBuilder, error) {
	var settings inferSettings
	for _, option := range options {
		option.addTo(&settings)
	}
	b := &requestBuilder{session: session, request: &pb.InferRequest{
		Model: model.name, Version: model.version, Split: settings.layout.split,
	}}
	if err := b.chooseOutputs(ctx, model, &settings.layout); err != nil {
		return nil, err
	}
	for _, option := range settings.request {
		option(b.request)
	}

	names := slices.Sorted(maps.Keys(inputs))
	var total, inputRoom uint64
	for _, name := range names {
		if err := inputs[name].checkSize(name); err != nil {
			return nil, err
		}
		size := uint64(len(inputs[name].Data))
		total, inputRoom = total+size, inputRoom+aligned(size)
	}
	if total <= inlineBytes {
		inputRoom = 0
	}
	var err error
	if outputRoom > inlineBytes {
		b.region, err = session.cache.takeIfFree(ctx, inputRoom+outputRoom, settings.layout.wait)
	}
	hasOutputRoom := b.region != nil
	switch {
	case hasOutputRoom || err != nil:
	case total > mostInlineBytes:
		b.region, err = session.cache.takeInTurn(ctx, inputRoom, settings.layout.wait)
	case inputRoom > 0:
		b.region, err = session.cache.takeIfFree(ctx, inputRoom, settings.layout.wait)
	}
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		b.addInput(name, inputs[name], inputRoom > 0 && b.region != nil)
	}
	if hasOutputRoom {
		b.request.OutputRoom = b.place(outputRoom)
	}
	return b, nil
}

func (b *requestBuilder) chooseOutputs(ctx context.Context, model *Model, settings *layoutSettings) error {
	names := settings.outputs
	if names == nil && settings.classes != nil {
		// A request that names one output gets no other, so it must name them all.
		info, err := model.recentInfo(ctx)
		if err != nil {
			return err
		}
		for name := range settings.classes {
			if _, err := find(info.Outputs, name, model.name, "output"); err != nil {
				return err
			}
		}
		names = namesOf(info.Outputs)
	}
	for _, name := range names {
		output := &pb.RequestedOutput{Name: name, Classification: settings.classes[name]}
		b.request.Outputs = append(b.request.Outputs, output)
	}
	return nil
}

func (b *requestBuilder) addInput(name string, tensor Tensor, inRegion bool) {
	input := &pb.Tensor{Name: name, Datatype: pb.DataType(tensor.DataType), Shape: tensor.Shape}
	if inRegion && len(tensor.Data) > 0 {
		slice := b.place(uint64(len(tensor.Data)))
		copy(b.region.window.Bytes()[slice.Offset:], tensor.Data)
		input.Content = &pb.Tensor_Slice{Slice: slice}
	} else {
		input.Content = &pb.Tensor_Data{Data: tensor.Data}
	}
	b.request.Inputs = append(b.request.Inputs, input)
}

// place returns the next size bytes of the region.
func (b *requestBuilder) place(size uint64) *pb.Slice {
	slice := &pb.Slice{LeaseId: b.region.info.Id, Offset: b.end, ByteSize: size}
	b.end += aligned(size)
	b.region.used = max(b.region.used, slice.Offset+size)
	return slice
}

func (b *requestBuilder) abandon(settled <-chan struct{}) { b.settled = settled }

func (b *requestBuilder) copyOutput(_ string, slice *pb.Slice) []byte {
	return bytes.Clone(b.region.window.Bytes()[slice.Offset:][:slice.ByteSize])
}

// close returns the region to the cache once the request, which ended with err, has settled.
func (b *requestBuilder) close(err error) {
	if b.region == nil {
		return
	}
	b.region.noteFailure(err)
	if b.settled == nil {
		b.session.cache.put(b.region)
		return
	}
	go func() {
		<-b.settled
		b.session.cache.put(b.region)
	}()
}

func aligned(size uint64) uint64 { return (size + alignment - 1) / alignment * alignment }
