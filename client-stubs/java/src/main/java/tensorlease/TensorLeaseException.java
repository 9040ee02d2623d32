package tensorlease;

import java.util.Optional;
import java.util.OptionalLong;
import tensorlease.v1.Error;
import tensorlease.v1.Outcome;
import tensorlease.v1.Reason;

/** Every failure of this library. Its message says what happened and what to do. */
public final class TensorLeaseException extends RuntimeException {
  private static final long serialVersionUID = 1;

  private final Error error;

  TensorLeaseException(Error error) {
    super(error.getMessage());
    this.error = error;
  }

  /** A refusal by this library: nothing was sent. */
  TensorLeaseException(Reason reason, String message) {
    this(refusal(reason, message).build());
  }

  static TensorLeaseException ofTensor(Reason reason, String name, String fault) {
    String message = "tensor \"" + name + "\" " + fault;
    return new TensorLeaseException(refusal(reason, message).setTensor(name).build());
  }

  static TensorLeaseException cancelled() {
    return new TensorLeaseException(Reason.REASON_CANCELLED, "the call was cancelled");
  }

  static TensorLeaseException mismatch(String name, String fault) {
    return ofTensor(Reason.REASON_TENSOR_MISMATCH, name, fault);
  }

  /** The cause. Reasons are stable, so programs can switch on them. */
  public Reason reason() {
    return error.getReason();
  }

  /** Whether the model ran. */
  public Outcome outcome() {
    // Only inference states an outcome, and no other call runs a model.
    boolean isStated = error.getOutcome() != Outcome.OUTCOME_UNSPECIFIED;
    return isStated ? error.getOutcome() : Outcome.OUTCOME_NOT_RUN;
  }

  /** Whether a retry may succeed. A retry is safe if the model has not run. */
  public boolean isRetryable() {
    return error.getRetryable();
  }

  /** The tensor at fault, if there is one. */
  public Optional<String> tensor() {
    return Optional.of(error.getTensor()).filter(name -> !name.isEmpty());
  }

  /** After {@code OUTPUT_TOO_SMALL}, the bytes that the output needs. */
  public OptionalLong neededByteSize() {
    long size = error.getNeededByteSize();
    return size > 0 ? OptionalLong.of(size) : OptionalLong.empty();
  }

  /** Triton's message, if the error came from Triton. */
  public Optional<String> upstreamMessage() {
    return Optional.of(error.getUpstreamMessage()).filter(text -> !text.isEmpty());
  }

  boolean isSettled() {
    return error.getSettled();
  }

  boolean isNotRun() {
    return outcome() == Outcome.OUTCOME_NOT_RUN;
  }

  /** Whether the daemon has exited or is shutting down. */
  boolean isForNextDaemon() {
    return reason() == Reason.REASON_DAEMON_UNAVAILABLE
        || reason() == Reason.REASON_SHUTTING_DOWN
        || reason() == Reason.REASON_SESSION_UNKNOWN;
  }

  boolean isForWantOfRoom() {
    return reason() == Reason.REASON_OUT_OF_MEMORY || reason() == Reason.REASON_QUOTA_EXCEEDED;
  }

  /** The same error, with another message. */
  TensorLeaseException saying(String message) {
    return new TensorLeaseException(error.toBuilder().setMessage(message).build());
  }

  /** The same error, for a request that the daemon may have. */
  TensorLeaseException afterSending() {
    return new TensorLeaseException(
        error.toBuilder().setOutcome(Outcome.OUTCOME_UNKNOWN).setSettled(false).build());
  }

  /** The same error, for a request that has been answered. */
  TensorLeaseException afterRunning() {
    return new TensorLeaseException(error.toBuilder().setOutcome(Outcome.OUTCOME_RAN).build());
  }

  /** The same error, for a request that the daemon does not have. */
  TensorLeaseException beforeSending() {
    return new TensorLeaseException(
        error.toBuilder().setOutcome(Outcome.OUTCOME_NOT_RUN).setSettled(true).build());
  }

  /** The same error, with this thread's stack. */
  TensorLeaseException again() {
    return new TensorLeaseException(error);
  }

  private static Error.Builder refusal(Reason reason, String message) {
    return Error.newBuilder()
        .setReason(reason)
        .setMessage(message)
        .setRetryable(reason == Reason.REASON_TIMEOUT || reason == Reason.REASON_DAEMON_UNAVAILABLE)
        .setSettled(true);
  }
}
