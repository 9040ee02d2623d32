// The Go client's conformance driver. See tests/conformance/README.md.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"time"

	tensorlease "github.com/tensorlease/tensorlease/client-stubs/go"
)

type reply map[string]any

type driver struct {
	objects sync.Map // by name
	cancels sync.Map // by command id

	mu  sync.Mutex
	out *json.Encoder
}

func main() {
	d := &driver{out: json.NewEncoder(os.Stdout)}
	in := json.NewDecoder(os.Stdin)
	in.UseNumber()
	for {
		var c command
		if err := in.Decode(&c); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		ctx, cancel := c.context()
		d.cancels.Store(c.ID, cancel)
		go func() {
			answer, err := d.repeat(ctx, &c)
			d.cancels.Delete(c.ID)
			cancel()
			d.send(c.ID, answer, err)
		}()
	}
}

func (d *driver) send(id int64, answer reply, err error) {
	if err != nil {
		answer = reply{"error": describeError(err)}
	}
	if answer == nil {
		answer = reply{}
	}
	answer["id"] = id
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.out.Encode(answer); err != nil {
		log.Fatal(err)
	}
}

func describeError(err error) reply {
	if failed, ok := errors.AsType[*tensorlease.Error](err); ok {
		return reply{
			"reason":    failed.Reason.String(),
			"outcome":   failed.Outcome.String(),
			"retryable": failed.Retryable,
			"message":   failed.Message,
		}
	}
	if errors.Is(err, errStreamClosed) {
		return reply{"reason": "CLOSED", "message": err.Error()}
	}
	return reply{"reason": "OTHER", "message": err.Error()}
}

// repeat runs a command once, or as many times at once as it says.
func (d *driver) repeat(ctx context.Context, c *command) (reply, error) {
	if c.Times == 0 {
		return d.run(ctx, c)
	}
	results := make([]reply, c.Times)
	var calls sync.WaitGroup
	for index := range results {
		calls.Go(func() {
			answer, err := d.run(ctx, c)
			if err != nil {
				answer = reply{"error": describeError(err)}
			}
			results[index] = answer
		})
	}
	calls.Wait()
	return reply{"results": results}, nil
}

func (d *driver) run(ctx context.Context, c *command) (reply, error) {
	target, _ := d.objects.Load(c.On)
	switch c.Op {
	case "connect":
		return d.keep(c.As)(connect(ctx, c))
	case "cancel":
		if cancel, ok := d.cancels.Load(c.Target); ok {
			cancel.(context.CancelFunc)()
		}
		return nil, nil
	case "close":
		return nil, target.(io.Closer).Close()
	case "model":
		return d.keep(c.As)(target.(*tensorlease.Client).ModelVersion(ctx, c.Name, c.Version))
	case "acquire":
		return d.keep(c.As)(target.(*tensorlease.Pool).Acquire(ctx))
	case "peek":
		return reply{"values": target}, nil
	case "step":
		sequence := target.(*tensorlease.Sequence)
		if lease, ok := d.objects.Load(c.Lease); ok {
			return resultReply(sequence.InferLease(ctx, lease.(*tensorlease.Lease), c.requestOptions()...))
		}
		return resultReply(sequence.Infer(ctx, c.Inputs.tensors(), c.inferOptions()...))
	case "next":
		return target.(*stream).next()
	case "write", "run", "gpu_handle", "view":
		return d.runOnLease(ctx, c, target.(*tensorlease.Lease))
	default:
		return d.runOnModel(ctx, c, target.(*tensorlease.Model))
	}
}

func (d *driver) runOnModel(ctx context.Context, c *command, model *tensorlease.Model) (reply, error) {
	switch c.Op {
	case "describe":
		return infoReply(model.Describe(ctx))
	case "infer":
		return resultReply(model.Infer(ctx, c.Inputs.tensors(), c.inferOptions()...))
	case "lease":
		return d.keep(c.As)(model.Lease(ctx, c.layoutOptions()...))
	case "pool":
		return d.keep(c.As)(model.Pool(ctx, c.Size, c.layoutOptions()...))
	case "sequence":
		return d.keep(c.As)(model.Sequence(c.sequenceOptions()...), nil)
	case "stream":
		return d.keep(c.As)(startStream(model, c), nil)
	}
	return nil, fmt.Errorf("there is no command %q", c.Op)
}

func (d *driver) runOnLease(ctx context.Context, c *command, lease *tensorlease.Lease) (reply, error) {
	switch c.Op {
	case "write":
		for name, tensor := range c.Inputs.tensors() {
			if err := lease.Write(ctx, name, tensor); err != nil {
				return nil, err
			}
		}
		return nil, nil
	case "run":
		result, err := lease.Infer(ctx, c.requestOptions()...)
		if err != nil {
			return nil, err
		}
		for name, output := range result.Outputs {
			if output.Data == nil {
				if result.Outputs[name], err = lease.Read(ctx, name); err != nil {
					return nil, err
				}
			}
		}
		return resultReply(result, nil)
	case "view":
		return d.keep(c.As)(tensorlease.Input[int32](ctx, lease, c.Name))
	}
	for _, location := range lease.Layout().Inputs {
		return reply{"handle": fmt.Sprintf("%x", location.CUDAHandle), "device": location.Device}, nil
	}
	return nil, errors.New("the lease has no input with room")
}

// keep returns a function that stores what a constructor made.
func (d *driver) keep(name string) func(any, error) (reply, error) {
	return func(object any, err error) (reply, error) {
		if err == nil {
			d.objects.Store(name, object)
		}
		return nil, err
	}
}

func connect(ctx context.Context, c *command) (*tensorlease.Client, error) {
	options := []tensorlease.ConnectOption{tensorlease.WithSocket(c.Socket), tensorlease.WithName(c.Name)}
	if c.WaitMS > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(c.WaitMS)*time.Millisecond)
		defer cancel()
		options = append(options, tensorlease.WithWaitForReady())
	}
	return tensorlease.Connect(ctx, options...)
}
