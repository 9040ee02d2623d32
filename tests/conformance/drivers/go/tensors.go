package main

import (
	"log"
	"os"

	tensorlease "github.com/tensorlease/tensorlease/client-stubs/go"
	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

type wireTensors map[string]struct {
	Datatype string
	Shape    []int64
	Values   []float64
	Strings  []string
	File     string
}

func (wire wireTensors) tensors() tensorlease.Tensors {
	tensors := tensorlease.Tensors{}
	for name, t := range wire {
		switch dataType := tensorlease.DataType(pb.DataType_value["DATA_TYPE_"+t.Datatype]); dataType {
		case tensorlease.Int32:
			tensors[name] = tensorlease.NewTensor(convert[int32](t.Values), t.Shape...)
		case tensorlease.Int64:
			tensors[name] = tensorlease.NewTensor(convert[int64](t.Values), t.Shape...)
		case tensorlease.FP32:
			tensors[name] = tensorlease.NewTensor(convert[float32](t.Values), t.Shape...)
		case tensorlease.Bytes:
			tensors[name] = tensorlease.NewStrings(t.Strings, t.Shape...)
		default:
			tensors[name] = tensorlease.Tensor{DataType: dataType, Shape: t.Shape, Data: must(os.ReadFile(t.File))}
		}
	}
	return tensors
}

func convert[To, From int32 | int64 | float32 | float64](from []From) []To {
	to := make([]To, len(from))
	for i, value := range from {
		to[i] = To(value)
	}
	return to
}

func resultReply(result *tensorlease.Result, err error) (reply, error) {
	if err != nil {
		return nil, err
	}
	outputs := reply{}
	for name, tensor := range result.Outputs {
		outputs[name] = tensorReply(tensor)
	}
	answer := reply{"outputs": outputs, "request_id": result.RequestID, "version": result.Version}
	if result.Parameters != nil {
		answer["parameters"] = result.Parameters
	}
	return answer, nil
}

func tensorReply(tensor tensorlease.Tensor) reply {
	answer := reply{"datatype": tensor.DataType.String(), "shape": append([]int64{}, tensor.Shape...)}
	switch tensor.DataType {
	case tensorlease.Int32:
		answer["values"] = must(tensorlease.Values[int32](tensor))
	case tensorlease.Int64:
		answer["values"] = must(tensorlease.Values[int64](tensor))
	case tensorlease.FP32:
		answer["values"] = convert[float64](must(tensorlease.Values[float32](tensor)))
	case tensorlease.Bytes:
		answer["strings"] = must(tensor.Strings())
	default:
		file := must(os.CreateTemp(".", "output"))
		defer file.Close()
		must(file.Write(tensor.Data))
		answer["file"] = file.Name()
	}
	return answer
}

func infoReply(info *tensorlease.ModelInfo, err error) (reply, error) {
	if err != nil {
		return nil, err
	}
	return reply{
		"inputs":         specsReply(info.Inputs),
		"outputs":        specsReply(info.Outputs),
		"max_batch_size": info.MaxBatchSize,
		"decoupled":      info.Decoupled,
		"stateful":       info.Stateful,
	}, nil
}

func specsReply(specs []tensorlease.TensorSpec) (answer []reply) {
	for _, spec := range specs {
		answer = append(answer, reply{"name": spec.Name, "datatype": spec.DataType.String(), "shape": spec.Shape})
	}
	return answer
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
