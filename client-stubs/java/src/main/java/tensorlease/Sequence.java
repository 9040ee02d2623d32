package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getEndSequenceMethod;

import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.BiFunction;
import java.util.function.Function;
import tensorlease.Turns.Turn;
import tensorlease.v1.EndSequenceRequest;
import tensorlease.v1.Reason;

/**
 * Steps that a stateful model runs in the order of their calls.
 *
 * <p>Mark the last with {@link Options#lastStep}. Without one, the daemon ends the sequence with a
 * step of zeros: at {@link #close}, or when the process dies.
 */
public final class Sequence implements AutoCloseable {
  private final Model model;
  private final tensorlease.v1.Sequence name;
  private final Turns turns = new Turns();

  /** The session in which it may be open. These fields belong to whoever has the turn. */
  private Session openIn;

  private boolean hasEnded;
  private boolean isKnownToBeOver;

  Sequence(Model model, tensorlease.v1.Sequence.Builder name) {
    this.model = model;
    this.name = name.build();
  }

  /** Runs the next step. */
  public Result step(Map<String, Tensor> inputs) {
    return step(inputs, Options.defaults());
  }

  /** As {@link #step(Map)}, with options. */
  public Result step(Map<String, Tensor> inputs, Options options) {
    return turns.run(stepping(options, (step, deadline) -> model.inferBy(inputs, step, deadline)));
  }

  /** Runs the next step in a filled lease of the same model. */
  public Result step(Lease lease, Options options) {
    Model other = lease.model;
    if (other.client != model.client || !other.toString().equals(model.toString())) {
      throw new TensorLeaseException(
          Reason.REASON_INVALID_REQUEST,
          "a step's lease must be of the sequence's client, model and version");
    }
    return turns.run(stepping(options, lease::infer));
  }

  /** As {@link #step(Map, Options)}, without waiting. */
  public CompletableFuture<Result> stepAsync(Map<String, Tensor> inputs, Options options) {
    return turns.runAsync(
        model.client.executor,
        stepping(options, (step, deadline) -> model.inferBy(inputs, step, deadline)));
  }

  /**
   * Runs the next step of a model that is decoupled too, and waits for its first answer. Read it to
   * its end before the next.
   */
  public ResultStream stream(Map<String, Tensor> inputs, Options options) {
    return turns.run(stepping(options, (step, deadline) -> model.streamBy(inputs, step, deadline)));
  }

  /** Ends the sequence if it is open, and waits until it has ended. */
  @Override
  public void close() {
    // On another thread, so that it is ended even if this one is interrupted.
    Deadline.NEVER.get("the end of a sequence", turns.runAsync(Threads.BACKGROUND, this::end));
  }

  private <T> Function<Turn, T> stepping(Options options, BiFunction<Options, Deadline, T> send) {
    Deadline deadline = options.deadline();
    return turn -> {
      deadline.get("the step before", turn.before);
      return advance(options, step -> send.apply(step, deadline));
    };
  }

  private <T> T advance(Options options, Function<Options, T> send) {
    if (hasEnded) {
      throw new TensorLeaseException(
          Reason.REASON_SEQUENCE_NOT_STARTED, "this sequence has ended. Begin another.");
    }
    checkNotLost();
    boolean isStart = openIn == null;
    boolean mayHaveRun = true;
    try {
      T answer = send.apply(options.with(it -> it.setSequence(name).setSequenceStart(isStart)));
      // A stream's last step may yet fail, and ending a sequence that is over is harmless.
      isKnownToBeOver = options.request.getSequenceEnd() && answer instanceof Result;
      return answer;
    } catch (TensorLeaseException e) {
      mayHaveRun = !e.isNotRun();
      if (!mayHaveRun) {
        checkNotLost();
      }
      throw e;
    } finally {
      if (mayHaveRun) {
        hasEnded = options.request.getSequenceEnd();
        openIn = isStart ? model.client.session() : openIn;
      }
    }
  }

  private void checkNotLost() {
    if (openIn != null && openIn != model.client.session()) {
      throw new TensorLeaseException(
          Reason.REASON_SEQUENCE_LOST,
          "the daemon was stopped and started, which ended this sequence. Begin another.");
    }
  }

  private Void end(Turn turn) {
    turn.before.join();
    Session session = openIn;
    openIn = null;
    hasEnded = true;
    if (session != null && !session.hasEnded() && !isKnownToBeOver) {
      var request = EndSequenceRequest.newBuilder().setSession(session.token).setSequence(name);
      session.call(getEndSequenceMethod(), request.setModel(model.name())::build, Deadline.NEVER);
    }
    return null;
  }
}
