package tensorlease;

import static java.util.concurrent.TimeUnit.MICROSECONDS;
import static java.util.concurrent.TimeUnit.NANOSECONDS;

import java.math.BigDecimal;
import java.time.Duration;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.TimeoutException;
import java.util.function.Supplier;
import tensorlease.v1.Reason;

/** A call's deadline. Every wait goes through one, and also responds to interrupts. */
final class Deadline {
  /** A wait that returns whether it succeeded. */
  interface Wait {
    boolean forNanos(long nanos) throws InterruptedException;
  }

  private static final long FOREVER = Long.MAX_VALUE / 2;
  static final Deadline NEVER = new Deadline(0, FOREVER, FOREVER);

  /** For background calls, which must reach a daemon however long that takes. */
  static final Deadline BACKGROUND = new Deadline(0, FOREVER, FOREVER);

  /** The time between two tries to reach a daemon that is away. */
  static final Duration RETRY_PAUSE = Duration.ofMillis(50);

  /** How long the daemon has to report a timeout. Only it knows whether the model ran. */
  private static final Duration GRACE = Duration.ofMillis(50);

  private final long start;
  private final long nanos;

  /** The timeout as the caller gave it, for errors to quote. */
  private final long givenNanos;

  private Deadline(long start, long nanos, long givenNanos) {
    this.givenNanos = givenNanos;
    this.start = start;
    this.nanos = Math.max(0, Math.min(nanos, FOREVER));
  }

  static Deadline after(Duration timeout) {
    long nanos = NANOSECONDS.convert(timeout);
    return new Deadline(System.nanoTime(), nanos, nanos);
  }

  /** Never 0, which the daemon takes for no limit. */
  static long micros(Duration duration) {
    return Math.max(1, MICROSECONDS.convert(duration));
  }

  /** What is left, for a request's {@code timeout_us}. */
  long micros() {
    return nanos == FOREVER ? 0 : micros(Duration.ofNanos(nanosLeft()));
  }

  long nanosLeft() {
    return nanos == FOREVER ? FOREVER : nanos - (System.nanoTime() - start);
  }

  boolean isLimited() {
    return nanos != FOREVER;
  }

  boolean hasPassed() {
    return nanosLeft() <= 0;
  }

  /** For a call that carries this deadline, in case the daemon is frozen. */
  Deadline withGrace() {
    return plus(GRACE);
  }

  /** Leaves half of the time for something else, if the first half is not too short. */
  Deadline halfway(Duration least) {
    long left = nanosLeft();
    long kept = Math.min(left, Math.max(left / 2, least.toNanos()));
    return isLimited() ? plus(Duration.ofNanos(kept - left)) : this;
  }

  Deadline plus(Duration more) {
    return new Deadline(start, nanos + more.toNanos(), givenNanos);
  }

  /** Rewrites the daemon's TIMEOUT to quote the caller's timeout, not what was left of it. */
  TensorLeaseException quoteIn(TensorLeaseException error) {
    return error.reason() == Reason.REASON_TIMEOUT && isLimited()
        ? error.saying(error.getMessage().replaceFirst("timeout of \\d\\S*", describe()))
        : error;
  }

  private String describe() {
    boolean isInSeconds = givenNanos % 1_000_000_000 == 0;
    BigDecimal count = BigDecimal.valueOf(givenNanos, isInSeconds ? 9 : 6).stripTrailingZeros();
    return "timeout of " + count.toPlainString() + (isInSeconds ? "s" : "ms");
  }

  void check(String what) {
    await(() -> what, left -> left > 0);
  }

  TensorLeaseException missed(String what) {
    return new TensorLeaseException(
        Reason.REASON_TIMEOUT, "the " + describe() + " passed while waiting for " + what);
  }

  void await(Supplier<String> what, Wait wait) {
    try {
      if (!wait.forNanos(nanosLeft())) {
        throw missed(what.get());
      }
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      throw new TensorLeaseException(
          Reason.REASON_CANCELLED, "interrupted while waiting for " + what.get());
    }
  }

  <T> T get(String what, Future<T> future) {
    if (!future.isDone()) {
      await(() -> what, left -> isDoneWithin(future, left));
    }
    try {
      return future.get();
    } catch (InterruptedException | ExecutionException e) {
      throw e.getCause() instanceof TensorLeaseException cause
          ? cause.again()
          : new IllegalStateException(e);
    }
  }

  /** Lets a moment pass between two tries. */
  void pause(String what) {
    long pause = RETRY_PAUSE.toNanos();
    await(
        () -> what,
        left -> {
          NANOSECONDS.sleep(Math.min(left, pause));
          return left > pause;
        });
  }

  static boolean isDoneWithin(Future<?> future, long nanos) throws InterruptedException {
    try {
      future.get(nanos, NANOSECONDS);
      return true;
    } catch (ExecutionException | TimeoutException e) {
      return future.isDone();
    }
  }
}
