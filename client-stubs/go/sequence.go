package tensorlease

import (
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

var sequenceHandles atomic.Uint64

// A Sequence is a run of steps that a stateful model takes in order. It is safe for concurrent use:
// steps run one at a time, in the order of the calls. If the process dies, the daemon ends it.
//
// A step that fails with [OutcomeNotRun] may be tried again, if no other was under way or waiting.
// Any other step that did not run, such as one that was cancelled too early for that, fails those
// after it with [ErrSequenceStepMissed]. Close the sequence then, and begin another.
type Sequence struct {
	model     *Model
	key       *pb.Sequence
	continues bool // another process has started it

	mu      sync.Mutex
	session *session // in which a step ran, or may have; nil before that
	ended   bool     // the last step ran, or may have
	open    bool     // the daemon may hold it open
	running int      // steps that have begun and not returned
	closed  bool

	queue       []*step // those that are not yet known to have run or failed; the first has the turn
	missed      bool    // a step did not run, so no new one may
	unconfirmed uint64  // the number of the latest step, if no one knows whether it ran
	abandoned   bool    // the latest step may still be in Triton
}

// A step is one call's place in its sequence's queue.
type step struct {
	turn   chan struct{} // closed when it is first in the queue, or missed is set
	queued bool          // it joined the queue behind another
	missed bool          // a step before it did not run
}

// A SequenceOption names a sequence.
type SequenceOption func(*Sequence)

// WithSequenceID gives the id that Triton gets, from 1 to 2^64-1. By default the daemon picks one.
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
	return func(s *Sequence) { s.key.Shared, s.continues = true, !start }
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
	err = s.run(ctx, func(session *session, mark RequestOption, _ func()) (err error) {
		result, err = s.model.infer(ctx, session, inputs, append(slices.Clip(options), mark))
		return err
	})
	return result, err
}

// InferLease runs the next step on a lease of the same model, as [Lease.Infer] does.
func (s *Sequence) InferLease(
	ctx context.Context, lease *Lease, options ...RequestOption,
) (result *Result, err error) {
	own, other := s.model, lease.model
	if own.conn != other.conn || own.name != other.name || own.version != other.version {
		return nil, failure(ErrInvalidRequest, "a step's lease must be of the sequence's client, model and version")
	}
	err = s.run(ctx, func(_ *session, mark RequestOption, _ func()) (err error) {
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
		return s.run(ctx, func(session *session, mark RequestOption, hasRun func()) error {
			return s.model.stream(ctx, session, inputs, append(slices.Clip(options), mark), func(part *Result) bool {
				hasRun() // the loop's body may take the next step
				return each(part)
			})
		})
	})
}

// Close ends a sequence that has had no [LastStep]: the daemon sends the model one of zeros.
// If a step is still running or was abandoned, or that takes over two seconds, it goes on in the
// background.
func (s *Sequence) Close() error {
	s.mu.Lock()
	s.closed = true
	wait := closeWait
	if s.abandoned {
		wait = timeoutGrace
	}
	done := s.endIfDue()
	s.mu.Unlock()
	select {
	case err := <-done:
		return err
	case <-time.After(wait):
		return nil
	}
}

// endIfDue has the daemon end a closed sequence, but never ahead of a step. It needs the lock.
func (s *Sequence) endIfDue() <-chan error {
	done := make(chan error, 1)
	if !s.closed || !s.open || s.running > 0 || s.key.Shared {
		close(done)
		return done
	}
	s.open = false
	session := s.session
	session.sequences.Delete(s)
	// The daemon ends it even if this times out, so the call need not stay open behind a step.
	wait := closeWait
	if s.abandoned {
		wait = 0
	}
	request := &pb.EndSequenceRequest{
		Session: session.token, Model: s.model.name, Sequence: s.key, TimeoutUs: micros(wait),
	}
	go func() {
		defer close(done)
		if err := tell(session, session.conn.stub.EndSequence, request); !refusedFor(err, ErrTimeout) {
			done <- err
		}
	}()
	return done
}

// A stepSender makes a request with mark as its last option. If it calls hasRun, the next step may
// go before it returns.
type stepSender func(session *session, mark RequestOption, hasRun func()) error

// run sends a step when its turn has come.
func (s *Sequence) run(ctx context.Context, send stepSender) (err error) {
	own := s.join()
	defer func() { s.leave(own, err) }()
	if own.queued {
		select {
		case <-own.turn:
		case <-ctx.Done():
			return contextError(ctx)
		}
	}
	return s.model.conn.withSession(ctx, func(session *session) error { return s.runIn(session, own, send) })
}

// runIn sends a step, and notes how far it got.
func (s *Sequence) runIn(session *session, own *step, send stepSender) error {
	isFirst, previous, err := s.begin(own, session)
	if err != nil {
		return err
	}
	defer s.finish(session)

	var request *pb.InferRequest
	mark := func(r *pb.InferRequest) {
		request = r
		r.Sequence, r.PreviousStep = s.key, previous
		// Another Sequence may have the caller's id open, and only a plain start is refused then.
		// A later step must never start: the daemon may have forgotten that the sequence was lost.
		r.SequenceStart = isFirst && s.key.GetHandle() == 0
		r.SequenceStartIfClosed = isFirst && !r.SequenceStart
	}
	confirmed := false
	err = send(session, mark, func() {
		if !confirmed {
			confirmed = true
			s.noteSent(request, session, 0)
			s.leave(own, nil)
		}
	})

	failed := asError(err)
	switch {
	case confirmed:
	case failed == nil || failed.Outcome == OutcomeRan:
		s.noteSent(request, session, 0)
	case failed.Outcome == OutcomeUnknown:
		s.noteSent(request, session, request.Number)
	default:
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.abandoned = failed != nil && failed.unsettled
	s.open = s.open && !(request.SequenceEnd && err == nil)
	return err
}

func (s *Sequence) join() *step {
	s.mu.Lock()
	defer s.mu.Unlock()
	own := &step{queued: len(s.queue) > 0 && !s.missed, missed: s.missed}
	if own.queued {
		own.turn = make(chan struct{})
	}
	if !own.missed {
		s.queue = append(s.queue, own)
	}
	return own
}

// leave passes the turn on, or fails the steps behind one that did not run.
func (s *Sequence) leave(own *step, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	index := slices.Index(s.queue, own)
	if index < 0 {
		return
	}
	behind := s.queue[index+1:]
	isNotRun := err != nil && asError(err).Outcome == OutcomeNotRun
	if isNotRun && (own.queued || len(behind) > 0 || refusedFor(err, ErrSequenceStepMissed)) {
		for _, later := range behind {
			later.missed = true
			close(later.turn)
		}
		s.queue, s.missed = s.queue[:index], true
		return
	}
	s.queue = behind // only the first can have run
	if len(behind) > 0 {
		close(behind[0].turn)
	}
}

// begin also returns the step that the daemon must have run, for this one to run.
func (s *Sequence) begin(own *step, session *session) (isFirst bool, previous uint64, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if own.missed {
		return false, 0, failure(ErrSequenceStepMissed,
			"an earlier step of this sequence did not run. Close it and begin another")
	}
	if s.ended || s.closed {
		return false, 0, failure(ErrSequenceNotStarted, "this sequence has ended. Begin another with Model.Sequence")
	}
	if !s.key.Shared {
		if s.session != nil && s.session != session {
			return false, 0, failure(ErrSequenceLost,
				"the daemon was stopped and started, which ended this sequence. Begin another")
		}
		session.sequences.Store(s, nil)
	}
	s.running++
	return s.session == nil && !s.continues, s.unconfirmed, nil
}

// noteSent is for a step that ran, or may have.
func (s *Sequence) noteSent(request *pb.InferRequest, session *session, unconfirmed uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.session, s.open = session, true
	s.ended, s.unconfirmed = request.SequenceEnd, unconfirmed
}

func (s *Sequence) finish(session *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running--
	if s.running == 0 && !s.open {
		session.sequences.Delete(s)
	}
	s.endIfDue()
}
