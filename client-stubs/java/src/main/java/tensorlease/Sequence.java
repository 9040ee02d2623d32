package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getEndSequenceMethod;

import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.BiFunction;
import java.util.function.Function;
import tensorlease.Turns.Turn;
import tensorlease.v1.EndSequenceRequest;
import tensorlease.v1.Holdings;
import tensorlease.v1.InferRequest;
import tensorlease.v1.Reason;

/**
 * Steps that a stateful model runs in the order of their calls.
 *
 * <p>Mark the last with {@link Options#lastStep}. Without one, the daemon ends the sequence with a
 * step of zeros: at {@link #close}, or when the process dies.
 *
 * <p>No step is skipped: after one that did not run, each fails with {@code SEQUENCE_STEP_MISSED}.
 * But a blocking step that throws the outcome {@code NOT_RUN} may be tried again, if no other step
 * was called for while it was under way.
 */
public final class Sequence implements AutoCloseable {
  private final Model model;
  private final tensorlease.v1.Sequence name;
  private final Map<Sequence, Holdings.OpenSequence> kept;
  private final Turns turns = new Turns(1);

  /** How many steps were called for. It changes together with the queue, under its lock. */
  private long stepCount;

  /** The first step that did not run and may not be tried again. */
  private final AtomicLong firstMissed = new AtomicLong(Long.MAX_VALUE);

  /** The session in which it may be open. These fields belong to whoever has the turn. */
  private Session openIn;

  private boolean hasEnded;

  /** The number of the last request, if it may yet turn out not to have run. */
  private long unanswered;

  /** Whether the last step gave its result, so that nothing can hold the end up. */
  private boolean isAtRest;

  Sequence(Model model, tensorlease.v1.Sequence.Builder name) {
    this.model = model;
    this.name = name.build();
    this.kept = model.client.keeper.sequences;
  }

  /** Runs the next step. */
  public Result step(Map<String, Tensor> inputs) {
    return step(inputs, Options.defaults());
  }

  /** As {@link #step(Map)}, with options. */
  public Result step(Map<String, Tensor> inputs, Options options) {
    return run(options, (step, deadline) -> model.inferBy(inputs, step, deadline));
  }

  /** Runs the next step in a filled lease of the same model. */
  public Result step(Lease lease, Options options) {
    Model other = lease.model;
    if (other.client != model.client || !other.toString().equals(model.toString())) {
      throw new TensorLeaseException(
          Reason.REASON_INVALID_REQUEST,
          "a step's lease must be of the sequence's client, model and version");
    }
    return run(options, lease::infer);
  }

  /** As {@link #step(Map, Options)}, without waiting. */
  public CompletableFuture<Result> stepAsync(Map<String, Tensor> inputs, Options options) {
    BiFunction<Options, Deadline, Result> send =
        (marked, deadline) -> model.inferBy(inputs, marked, deadline);
    synchronized (turns) {
      Step step = new Step(++stepCount, false, options, options.deadline());
      return turns.runAsync(step.deadline, turn -> runInTurn(step, turn, send));
    }
  }

  /**
   * Runs the next step of a model that is decoupled too, and waits for its first answer. Read it to
   * its end before the next.
   */
  public ResultStream stream(Map<String, Tensor> inputs, Options options) {
    return run(options, (step, deadline) -> model.streamBy(inputs, step, deadline));
  }

  /**
   * Ends the sequence if it is open, after the steps that were called for. It waits until the
   * sequence has ended, unless the last step failed or was a stream, which may still be running.
   */
  @Override
  public void close() {
    // On another thread, so that it is ended even if this one is interrupted.
    Deadline.NEVER.get("the end of a sequence", turns.runAsync(Deadline.NEVER, this::end));
  }

  private <T> T run(Options options, BiFunction<Options, Deadline, T> send) {
    Step step;
    Turn turn;
    synchronized (turns) {
      step = new Step(++stepCount, true, options, options.deadline());
      turn = turns.join();
    }
    return turn.run(unused -> runInTurn(step, turn, send));
  }

  private <T> T runInTurn(Step step, Turn turn, BiFunction<Options, Deadline, T> send) {
    try {
      step.deadline.get("the step before", turn.come);
      if (step.place > firstMissed.get()) {
        throw new TensorLeaseException(
            Reason.REASON_SEQUENCE_STEP_MISSED,
            "an earlier step of this sequence did not run. Close it and begin another.");
      }
      return advance(step.options, marked -> send.apply(marked, step.deadline));
    } catch (RuntimeException e) {
      if (!(e instanceof TensorLeaseException error) || error.isNotRun()) {
        noteMissed(step, turn);
      }
      throw e;
    }
  }

  private void noteMissed(Step step, Turn turn) {
    synchronized (turns) {
      if (!step.isBlocking || turn.wasQueued || step.place != stepCount) {
        firstMissed.accumulateAndGet(step.place, Math::min);
      }
    }
  }

  private <T> T advance(Options options, Function<Options, T> send) {
    if (hasEnded) {
      throw new TensorLeaseException(
          Reason.REASON_SEQUENCE_NOT_STARTED, "this sequence has ended. Begin another.");
    }
    checkNotLost();
    boolean isLast = options.request.getSequenceEnd();
    boolean mayHaveRun = true;
    isAtRest = false;
    if (openIn == null) {
      kept.put(
          this,
          Holdings.OpenSequence.newBuilder().setModel(model.name()).setSequence(name).build());
    }
    try {
      T answer = send.apply(options.with(this::mark));
      unanswered = 0;
      isAtRest = answer instanceof Result;
      return answer;
    } catch (TensorLeaseException e) {
      mayHaveRun = !e.isNotRun();
      if (mayHaveRun) {
        unanswered = e.isSettled() ? 0 : e.requestNumber;
      } else {
        checkNotLost();
      }
      throw e;
    } finally {
      if (mayHaveRun) {
        hasEnded = isLast;
        openIn = openIn == null ? model.client.session() : openIn;
      }
      // A stream's last step may yet fail, and ending a sequence that is over is harmless.
      if (openIn == null || (isLast && isAtRest)) {
        kept.remove(this);
      }
    }
  }

  private void mark(InferRequest.Builder step) {
    step.setSequence(name).setPreviousStep(unanswered);
    // A later step must not start it anew, in the session that follows a stop of the daemon.
    step.setSequenceStartIfClosed(openIn == null);
    // Another sequence may have the caller's id. Only an outright start refuses to join that.
    step.setSequenceStart(openIn == null && !name.hasHandle());
  }

  private void checkNotLost() {
    if (openIn != null && openIn != model.client.session()) {
      throw new TensorLeaseException(
          Reason.REASON_SEQUENCE_LOST,
          "the daemon was stopped and started, which ended this sequence. Begin another.");
    }
  }

  private Void end(Turn turn) {
    turn.come.join();
    Session session = openIn;
    openIn = null;
    hasEnded = true;
    if (kept.remove(this) == null || session.hasEnded()) {
      return null;
    }
    var request = EndSequenceRequest.newBuilder().setSession(session.token).setSequence(name);
    // The daemon ends it whatever the timeout.
    request.setModel(model.name()).setTimeoutUs(isAtRest ? 0 : 1);
    var ending = session.tell(getEndSequenceMethod(), request::build, Session::isPassing);
    if (isAtRest) {
      session.await("the end of a sequence", ending, Deadline.NEVER);
    }
    return null;
  }

  private record Step(long place, boolean isBlocking, Options options, Deadline deadline) {}
}
