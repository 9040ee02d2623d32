package tensorlease

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

var sequenceHandles atomic.Uint64

// A Sequence is a run of steps that a stateful model takes in order. It is for one goroutine at a
// time, though any may close it. If the process dies, the daemon ends it.
type Sequence struct {
	model *Model
	key   *pb.Sequence

	mu      sync.Mutex
	session *session // of its latest step
	started bool     // a first step was sent, and not refused
	ended   bool     // likewise the last
	open    bool     // the daemon may hold it open
	busy    bool     // a step is running
	closed  bool
}

// A SequenceOption names a sequence.
type SequenceOption func(*Sequence)

// WithSequenceID gives the id that Triton gets, from 1 to 2^63-1. By default the daemon picks one.
func WithSequenceID(id uint64) SequenceOption {
	return func(s *Sequence) { s.key.Key = &pb.Sequence_Id{Id: id} }
}

// WithSequenceTextID is like [WithSequenceID], for an id of 1 to 128 bytes of text.
func WithSequenceTextID(id string) SequenceOption {
	return func(s *Sequence) { s.key.Key = &pb.Sequence_TextId{TextId: id} }
}

// WithSharing makes a sequence with an id belong to the user, so that its processes can take turns.
// The first step starts it afresh if start is set, and else continues it. Close leaves it open.
func WithSharing(start bool) SequenceOption {
	return func(s *Sequence) { s.key.Shared, s.started = true, !start }
}

// LastStep marks a step as its sequence's last.
func LastStep() RequestOption {
	return func(r *pb.InferRequest) { r.SequenceEnd = true }
}

// Sequence returns a new sequence, which its first step starts.
func (m *Model) Sequence(options ...SequenceOption) *Sequence {
	s := &Sequence{model: m, key: &pb.Sequence{Key: &pb.Sequence_Handle{Handle: sequenceHandles.Add(1)}}}
	for _, option := range options {
		option(s)
	}
	return s
}

// Infer runs the next step, as [Model.Infer] does.
func (s *Sequence) Infer(
	ctx context.Context, inputs Tensors, options ...InferOption,
) (result *Result, err error) {
	err = s.step(ctx, func(mark RequestOption) (err error) {
		result, err = s.model.Infer(ctx, inputs, append(slices.Clip(options), mark)...)
		return err
	})
	return result, err
}

// InferLease runs the next step on a lease of the same model, as [Lease.Infer] does.
func (s *Sequence) InferLease(
	ctx context.Context, lease *Lease, options ...RequestOption,
) (result *Result, err error) {
	own, other := s.model, lease.model
	if own.link != other.link || own.name != other.name || own.version != other.version {
		return nil, failure(ErrInvalidRequest, "a step's lease must be of the sequence's client, model and version")
	}
	err = s.step(ctx, func(mark RequestOption) (err error) {
		result, err = lease.Infer(ctx, append(slices.Clip(options), mark)...)
		return err
	})
	return result, err
}

// Stream runs the next step of a model that is decoupled too, as [Model.Stream] does.
func (s *Sequence) Stream(
	ctx context.Context, inputs Tensors, options ...InferOption,
) iter.Seq2[*Result, error] {
	return yieldParts(func(each func(*Result) bool) error {
		return s.step(ctx, func(mark RequestOption) error {
			return s.model.stream(ctx, inputs, append(slices.Clip(options), mark), each)
		})
	})
}

// Close ends a sequence that has had no [LastStep]: the daemon sends the model one of zeros.
// If a step is still running, or that takes over two seconds, it goes on in the background.
func (s *Sequence) Close() error {
	s.mu.Lock()
	s.closed = true
	done := s.endIfDue()
	s.mu.Unlock()
	select {
	case err := <-done:
		return err
	case <-time.After(closeWait):
		return nil
	}
}

// endIfDue has the daemon end a closed sequence, but never ahead of a step. It needs the lock.
func (s *Sequence) endIfDue() <-chan error {
	done := make(chan error, 1)
	if !s.closed || !s.open || s.busy || s.key.Shared {
		close(done)
		return done
	}
	s.open = false
	session := s.session
	request := &pb.EndSequenceRequest{Session: session.token, Model: s.model.name, Sequence: s.key}
	go func() { done <- tell(session, session.link.stub.EndSequence, request) }()
	return done
}

// step has send make a request with the option that it is given last, and notes how far that got.
func (s *Sequence) step(ctx context.Context, send func(mark RequestOption) error) error {
	session, err := s.model.link.session(ctx)
	if err != nil {
		return err
	}
	start, err := s.begin(session)
	if err != nil {
		return err
	}
	defer s.finish()
	var end bool
	err = send(func(r *pb.InferRequest) {
		r.Sequence, r.SequenceStart, end = s.key, start, r.SequenceEnd
		// The step may have waited through a restart.
		if latest := s.model.link.state.Load().session; latest != nil {
			session = latest
		}
	})

	s.mu.Lock()
	defer s.mu.Unlock()
	if start {
		s.session = session
	}
	if failed := asError(err); failed != nil && failed.Outcome == OutcomeNotRun {
		if start { // the id may be another Sequence's, which Close must not end
			s.started, s.open = false, false
		}
		return cmp.Or(s.checkNotLost(session), err)
	}
	s.ended = s.ended || end
	s.open = s.open && !(end && err == nil)
	return err
}

func (s *Sequence) begin(session *session) (start bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended || s.closed {
		return false, failure(ErrSequenceNotStarted, "this sequence has ended. Begin another with Model.Sequence")
	}
	if err := s.checkNotLost(session); err != nil {
		return false, err
	}
	start = !s.started
	s.session, s.started, s.open, s.busy = session, true, true, true
	return start, nil
}

func (s *Sequence) finish() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busy = false
	s.endIfDue()
}

func (s *Sequence) checkNotLost(current *session) error {
	if s.started && current != s.session && !s.key.Shared {
		return failure(ErrSequenceLost,
			"the daemon was stopped and started, which ended this sequence. Begin another")
	}
	return nil
}
