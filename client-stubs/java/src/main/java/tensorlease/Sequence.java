package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getEndSequenceMethod;

import com.google.common.base.Throwables;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.BiFunction;
import tensorlease.Turns.Turn;
import tensorlease.v1.EndSequenceRequest;
import tensorlease.v1.Holdings;
import tensorlease.v1.Outcome;
import tensorlease.v1.Reason;

/**
 * Steps that a stateful model runs in the order of their calls.
 *
 * <p>Mark the last with {@link Options#lastStep}. Without one, the daemon ends the sequence with a
 * step of zeros: at {@link #close}, or when the process dies. Neither ends a shared one.
 *
 * <p>If a step does not run, later ones fail with {@code SEQUENCE_STEP_MISSED}. You may retry a
 * blocking step that threw with the outcome {@code NOT_RUN}, if no other step was called meanwhile.
 */
public final class Sequence implements AutoCloseable {
  private final Model model;
  private final tensorlease.v1.Sequence name;
  private final boolean start;
  private final Map<Sequence, Holdings.OpenSequence> kept;
  private final Turns turns = new Turns(1);

  /**
   * The number of the step that the next must follow. It changes with the queue, under its lock.
   */
  private long latest;

  /** The session in which it may be open. These fields belong to whoever has the turn. */
  private Session openIn;

  private boolean hasEnded;

  /** The number of the last step that is known to have run. */
  private long lastRun;

  /** The last step that ran or may have, and the token of the client's session at that time. */
  private long lastSent;

  private String lastSentIn = "";

  /** Whether the last step returned its result, so that ending cannot be delayed by it. */
  private boolean isAtRest;

  Sequence(Model model, tensorlease.v1.Sequence.Builder name, boolean start) {
    this.model = model;
    this.name = name.build();
    this.start = start;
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
    Step step = new Step(options);
    return Threads.begin(
        work -> step.turn.come.thenRunAsync(work, Threads.SHARED),
        step.deadline,
        caller ->
            CompletableFuture.completedFuture(step)
                .thenApply(Step::begin)
                .thenCompose(
                    marked ->
                        new RequestBuilder(model, inputs, marked, step.deadline).inferAsync(caller))
                .handle((result, failure) -> step.finish(result, Threads.causeOf(failure))));
  }

  /**
   * Runs the next step of a model that is decoupled too, and waits for its first answer. Read it to
   * its end before the next.
   */
  public ResultStream stream(Map<String, Tensor> inputs, Options options) {
    return run(options, (step, deadline) -> model.streamBy(inputs, step, deadline));
  }

  /**
   * Ends the sequence if it is open and not shared, after the steps already called. It waits for
   * that, unless the last step failed or was a stream, and so may still be running.
   */
  @Override
  public void close() {
    // On another thread, so that it is ended even if this one is interrupted.
    Deadline.NEVER.get("the end of a sequence", turns.runAsync(Deadline.NEVER, this::end));
  }

  private <T> T run(Options options, BiFunction<Options, Deadline, T> send) {
    Step step = new Step(options);
    T answer;
    try {
      answer = send.apply(step.begin(), step.deadline);
    } catch (RuntimeException | Error e) {
      synchronized (turns) {
        if (isRefusal(e) && !step.turn.wasQueued && latest == step.number) {
          latest = step.previous;
        }
      }
      return step.finish(null, e);
    }
    return step.finish(answer, null);
  }

  private static boolean isRefusal(Throwable failure) {
    return failure != null && (!(failure instanceof TensorLeaseException e) || e.isNotRun());
  }

  private void checkNotLost() {
    if (!name.getShared() && openIn != null && openIn != model.client.session()) {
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

  /**
   * A step gets its number when it is called, and names the previous step. The daemon can then
   * refuse it if the previous one did not run, even if that one was never sent.
   */
  private final class Step {
    final Options options;
    final Deadline deadline;
    final long number;
    final long previous;
    final Turn turn;
    private boolean hasBegun;

    Step(Options options) {
      this.options = options;
      deadline = options.deadline();
      synchronized (turns) {
        previous = latest;
        number = latest = model.client.session().connection.numbers().incrementAndGet();
        turn = turns.join();
      }
    }

    /** Waits for its turn, and gives the options to send it with. */
    Options begin() {
      deadline.get("the step before", turn.come);
      if (hasEnded) {
        throw new TensorLeaseException(
            Reason.REASON_SEQUENCE_NOT_STARTED, "this sequence has ended. Begin another.");
      }
      checkNotLost();
      hasBegun = true;
      isAtRest = false;
      if (!name.getShared()) {
        var holding = Holdings.OpenSequence.newBuilder().setModel(model.name()).setSequence(name);
        kept.computeIfAbsent(Sequence.this, unused -> holding.build());
      }
      return options.with(
          step -> {
            step.setSequence(name).setSequenceStart(start && previous == 0);
            step.setNumber(number).setPreviousStep(previous == lastRun ? 0 : previous);
            step.setSession(previous == lastSent ? lastSentIn : "");
          });
    }

    /** Passes the turn on, and returns the answer or throws the failure. */
    <T> T finish(T answer, Throwable failure) {
      try {
        if (hasBegun) {
          note(answer, failure);
        }
      } finally {
        turn.end();
      }
      if (failure == null) {
        return answer;
      }
      Throwables.throwIfUnchecked(failure);
      throw new IllegalStateException(failure);
    }

    private void note(Object answer, Throwable failure) {
      if (!isRefusal(failure)) {
        boolean isInDoubt =
            failure instanceof TensorLeaseException e && e.outcome() == Outcome.OUTCOME_UNKNOWN;
        lastRun = isInDoubt ? lastRun : number;
        lastSent = number;
        lastSentIn = model.client.session().token;
        hasEnded = options.request.getSequenceEnd();
        isAtRest = answer instanceof Result;
        openIn = openIn == null ? model.client.session() : openIn;
      }
      // A stream's last step may yet fail, and ending a sequence that is over is harmless.
      if (openIn == null || (hasEnded && isAtRest)) {
        kept.remove(Sequence.this);
      }
      if (isRefusal(failure)) {
        checkNotLost();
      }
    }
  }
}
