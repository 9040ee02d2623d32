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
// If a step does not run, later ones fail with [ErrSequenceStepMissed]: close the sequence and
// begin another. You may retry a step only if it failed with [OutcomeNotRun], and no other step was
// running or waiting.
type Sequence struct {
	model     *Model
	key       *pb.Sequence
	continues bool // another process has started it

	mu      sync.Mutex
	session *session // in which a step ran, or may have; nil before that
	ended   bool     // the last step ran, or may have
	open    bool     // the daemon may hold it open
	running int      // steps that have been called for and have not returned
	closed  bool

	latest    *step // the one that the next must follow
	abandoned bool  // the latest step that was sent may still be in Triton
}

// A step gets its number when it is called, and names the previous step. The daemon can then refuse
// it if the previous one did not run, even if that one was never sent.
type step struct {
	number uint64        // 0 for the one that stands before the first
	over   chan struct{} // closed once the next may be sent
	hasRun bool
	sentIn *session // nil unless it ran, or may have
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

// WithSharing makes a sequence with an id belong to the user, so that the user's processes can take
// turns. If start is set, the first step restarts it. Otherwise it continues. Close leaves it open.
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
	s.latest = &step{over: make(chan struct{})}
	close(s.latest.over)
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

// Close ends a sequence that has had no [LastStep]: the daemon sends a last step of zeros. Close
// waits up to two seconds for that, or not at all if a step is still running or was abandoned.
func (s *Sequence) Close() error {
	s.mu.Lock()
	s.closed = true
	wait := closeWait
	if s.abandoned {
		wait = grace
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
	session.conn.sequences.Delete(s)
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
	s.mu.Lock()
	own, previous := &step{number: s.model.conn.numbers.Add(1), over: make(chan struct{})}, s.latest
	s.latest = own
	s.running++
	s.mu.Unlock()
	wasAlone := isClosed(previous.over)
	defer func() { s.finish(own, previous, wasAlone && err != nil && asError(err).Outcome == OutcomeNotRun) }()

	passTurn := sync.OnceFunc(func() { close(own.over) })
	select {
	case <-previous.over:
		defer passTurn()
	case <-ctx.Done():
		go func() {
			<-previous.over
			passTurn()
		}()
		return contextError(ctx)
	}
	return s.model.conn.withSession(ctx, func(session *session) error {
		return s.runIn(session, own, previous, send, passTurn)
	})
}

// runIn sends a step, and notes how far it got.
func (s *Sequence) runIn(session *session, own, previous *step, send stepSender, passTurn func()) error {
	if err := s.begin(session); err != nil {
		return err
	}
	isLast := false
	mark := func(r *pb.InferRequest) {
		r.Sequence, r.Number, isLast = s.key, own.number, r.SequenceEnd
		r.SequenceStart = previous.number == 0 && !s.continues
		// A shared sequence outlasts its session, but the numbers of its steps do not.
		if !previous.hasRun && (previous.sentIn == nil || previous.sentIn == session) {
			r.PreviousStep = previous.number
		}
	}
	noteSent := func(hasRun bool) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if !own.hasRun {
			s.session, s.open, s.ended, own.hasRun = session, true, isLast, hasRun
			own.sentIn = session
		}
	}
	err := send(session, mark, func() {
		noteSent(true)
		passTurn()
	})
	failed := asError(err)
	if failed != nil && failed.Outcome == OutcomeNotRun {
		return err
	}
	noteSent(failed == nil || failed.Outcome == OutcomeRan)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.abandoned = failed != nil && failed.unsettled
	s.open = s.open && !(isLast && err == nil)
	return err
}

func (s *Sequence) begin(session *session) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.ended || s.closed:
		return failure(ErrSequenceNotStarted, "this sequence has ended. Begin another with Model.Sequence")
	case s.key.Shared:
	case s.session != nil && s.session != session:
		return failure(ErrSequenceLost, "the daemon was stopped and started, which ended this sequence. Begin another")
	default:
		s.model.conn.sequences.Store(s, nil)
	}
	return nil
}

// finish allows a retry of a step that was refused, unless another step has followed it.
func (s *Sequence) finish(own, previous *step, wasRefused bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if wasRefused && s.latest == own {
		s.latest = previous
	}
	if s.running--; s.running == 0 && !s.open {
		s.model.conn.sequences.Delete(s)
	}
	s.endIfDue()
}
