package main

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	tensorlease "github.com/tensorlease/tensorlease/client-stubs/go"
)

type command struct {
	ID, Target            int64
	Op, On, As, Lease     string
	Socket, Name, Version string
	WaitMS                int64 `json:"wait_ms"`
	TimeoutMS             int64 `json:"timeout_ms"`
	Size, Times           int
	SequenceID            any `json:"sequence_id"`
	Start                 *bool
	Shared, End           bool
	Inputs                wireTensors

	Shapes    map[string][]int64
	ByteSizes map[string]uint64 `json:"byte_sizes"`
	Memory    string
	Split     bool

	Options struct {
		TimeoutMS      int64  `json:"timeout_ms"`
		QueueTimeoutMS int64  `json:"queue_timeout_ms"`
		RequestID      string `json:"request_id"`
		Priority       uint64
		Traceparent    string
		Outputs        []string
		Classification map[string]uint32
		Parameters     map[string]any
		Headers        map[string]string
		Split          bool
	}
}

func (c *command) context() (context.Context, context.CancelFunc) {
	if timeout := cmp.Or(c.TimeoutMS, c.Options.TimeoutMS); timeout > 0 {
		return context.WithTimeout(context.Background(), time.Duration(timeout)*time.Millisecond)
	}
	return context.WithCancel(context.Background())
}

func (c *command) layoutOptions() (options []tensorlease.LayoutOption) {
	for name, shape := range c.Shapes {
		options = append(options, tensorlease.WithShape(name, shape...))
	}
	for name, size := range c.ByteSizes {
		options = append(options, tensorlease.WithByteSize(name, size))
	}
	if c.Split {
		options = append(options, tensorlease.WithSplitLayout())
	}
	if c.WaitMS > 0 {
		options = append(options, tensorlease.WithWaitForRoom(time.Duration(c.WaitMS)*time.Millisecond))
	}
	if c.Memory == "cuda" {
		options = append(options, tensorlease.WithMemory(tensorlease.CUDAMemory, ""))
	}
	return options
}

func (c *command) sequenceOptions() (options []tensorlease.SequenceOption) {
	switch id := c.SequenceID.(type) {
	case json.Number:
		options = append(options, tensorlease.WithSequenceID(uint64(must(id.Int64()))))
	case string:
		options = append(options, tensorlease.WithSequenceTextID(id))
	}
	if c.Shared {
		options = append(options, tensorlease.WithSharing(c.Start == nil || *c.Start))
	}
	return options
}

func (c *command) requestOptions() []tensorlease.RequestOption {
	options := []tensorlease.RequestOption{
		tensorlease.WithRequestID(c.Options.RequestID),
		tensorlease.WithPriority(c.Options.Priority),
		tensorlease.WithTraceContext(c.Options.Traceparent, ""),
	}
	for name, value := range c.Options.Parameters {
		options = append(options, parameter(name, value))
	}
	for name, value := range c.Options.Headers {
		options = append(options, tensorlease.WithHeader(name, value))
	}
	if timeout := c.Options.QueueTimeoutMS; timeout > 0 {
		options = append(options, tensorlease.WithQueueTimeout(time.Duration(timeout)*time.Millisecond))
	}
	if c.Options.Split {
		options = append(options, tensorlease.WithSplit())
	}
	if c.End {
		options = append(options, tensorlease.LastStep())
	}
	return options
}

func (c *command) inferOptions() []tensorlease.InferOption {
	options := []tensorlease.InferOption{tensorlease.WithOutputs(c.Options.Outputs...)}
	for name, count := range c.Options.Classification {
		options = append(options, tensorlease.WithClassification(name, count))
	}
	for _, option := range c.requestOptions() {
		options = append(options, option)
	}
	return options
}

func parameter(name string, value any) tensorlease.RequestOption {
	switch value := value.(type) {
	case bool:
		return tensorlease.WithParameter(name, value)
	case json.Number:
		if whole, err := value.Int64(); err == nil {
			return tensorlease.WithParameter(name, whole)
		}
		return tensorlease.WithParameter(name, must(value.Float64()))
	}
	return tensorlease.WithParameter(name, value.(string))
}
