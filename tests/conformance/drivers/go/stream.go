package main

import (
	"errors"

	tensorlease "github.com/tensorlease/tensorlease/client-stubs/go"
)

var errStreamClosed = errors.New("the loop over this stream was left")

// A stream is a range loop that passes on one part for each `next`.
type stream struct {
	parts  chan part
	cancel func()
	closed bool
}

type part struct {
	result *tensorlease.Result
	err    error
}

func startStream(model *tensorlease.Model, c *command) *stream {
	ctx, cancel := c.context()
	s := &stream{parts: make(chan part), cancel: cancel}
	go func() {
		defer close(s.parts)
		for result, err := range model.Stream(ctx, c.Inputs.tensors(), c.inferOptions()...) {
			s.parts <- part{result, err}
		}
	}()
	return s
}

func (s *stream) next() (reply, error) {
	if s.closed {
		return nil, errStreamClosed
	}
	if part, ok := <-s.parts; ok {
		return resultReply(part.result, part.err)
	}
	return reply{"done": true}, nil
}

func (s *stream) Close() error {
	s.closed = true
	s.cancel()
	for range s.parts {
	}
	return nil
}
