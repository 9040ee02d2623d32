package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getInferStreamMethod;

import java.lang.ref.Cleaner;
import java.lang.ref.Reference;
import java.util.Iterator;
import java.util.NoSuchElementException;
import java.util.Optional;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Consumer;
import tensorlease.v1.InferStreamRequest;
import tensorlease.v1.InferStreamResponse;
import tensorlease.v1.Reason;

/**
 * The responses of a decoupled model, for one thread to iterate over once.
 *
 * <p>An error is thrown after the responses that came before it. Any thread may close the stream,
 * which stops the model. So does interrupting its reader, or an exception from {@link #forEach}.
 * Leaving a {@code for} loop does not, so put the loop in try-with-resources.
 */
public final class ResultStream implements Iterable<Result>, Iterator<Result>, AutoCloseable {
  private final PendingRequest pending;
  private final AtomicBoolean isOver = new AtomicBoolean();
  private final Exchange<?, InferStreamResponse> exchange;
  private final Cleaner.Cleanable stopping;
  private volatile boolean isClosed;
  private Result next;

  ResultStream(PendingRequest pending) {
    this.pending = pending;
    try {
      pending.session.reach(pending.deadline);
    } catch (TensorLeaseException e) {
      throw pending.fail(e);
    }
    exchange =
        pending.send(
            getInferStreamMethod(), it -> InferStreamRequest.newBuilder().setRequest(it).build());
    stopping = Threads.CLEANER.register(this, stopper(pending, isOver, exchange));
    if (pending.isStep()) {
      // Its sequence must know whether the step was refused.
      hasNext();
    }
  }

  @Override
  public Iterator<Result> iterator() {
    return this;
  }

  @Override
  public boolean hasNext() {
    checkOpen();
    if (next == null && !isOver.get()) {
      next = receive().map(part -> Result.of(part.getResponse(), slice -> null)).orElse(null);
    }
    return next != null;
  }

  @Override
  public Result next() {
    if (!hasNext()) {
      throw new NoSuchElementException("the stream has ended");
    }
    Result result = next;
    next = null;
    return result;
  }

  @Override
  public void forEach(Consumer<? super Result> action) {
    forEachRemaining(action);
  }

  @Override
  public void forEachRemaining(Consumer<? super Result> action) {
    try {
      Iterator.super.forEachRemaining(action);
    } finally {
      if (!isOver.get()) {
        close();
      }
    }
  }

  @Override
  public void close() {
    isClosed = true;
    stopping.clean();
  }

  /** It does not refer to the stream, so that it can also stop one that was dropped. */
  private static Runnable stopper(
      PendingRequest pending, AtomicBoolean isOver, Exchange<?, ?> exchange) {
    return () -> {
      if (!isOver.getAndSet(true)) {
        exchange.giveUp(TensorLeaseException.cancelled());
        pending.abandon();
      }
    };
  }

  private Optional<InferStreamResponse> receive() {
    try {
      Optional<InferStreamResponse> part = exchange.await(pending.deadline).next(pending.deadline);
      if (part.isEmpty() && !isOver.getAndSet(true)) {
        pending.settled.complete(null);
      }
      return part;
    } catch (TensorLeaseException e) {
      checkOpen();
      throw isOver.getAndSet(true) ? e : pending.fail(e);
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  private void checkOpen() {
    if (isClosed) {
      throw new TensorLeaseException(Reason.REASON_CANCELLED, "this stream is closed")
          .afterSending();
    }
  }
}
