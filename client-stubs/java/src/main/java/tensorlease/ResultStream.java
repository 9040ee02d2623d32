package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getInferStreamMethod;

import java.util.Iterator;
import java.util.NoSuchElementException;
import java.util.Optional;
import java.util.concurrent.atomic.AtomicBoolean;
import tensorlease.v1.InferStreamRequest;
import tensorlease.v1.InferStreamResponse;
import tensorlease.v1.Reason;

/**
 * The answers of a decoupled model, for one thread to iterate over once.
 *
 * <p>An error is thrown after the answers that preceded it. Any thread may close the stream, which
 * stops the model.
 */
public final class ResultStream implements Iterable<Result>, Iterator<Result>, AutoCloseable {
  private final Flight flight;
  private final AtomicBoolean isOver = new AtomicBoolean();
  private volatile boolean isClosed;
  private volatile Call<InferStreamResponse> call;
  private boolean hasBegun;
  private Result next;

  ResultStream(Flight flight) {
    this.flight = flight;
    try {
      flight.send(this::start);
    } catch (TensorLeaseException e) {
      throw flight.fail(e);
    }
    if (flight.message().hasSequence()) {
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
  public void close() {
    isClosed = true;
    if (!isOver.getAndSet(true)) {
      call.cancel();
      flight.abandon();
    }
  }

  private Call<InferStreamResponse> start() {
    var request = InferStreamRequest.newBuilder().setRequest(flight.message()).build();
    call = flight.session.daemon.start(getInferStreamMethod(), request);
    if (isClosed) {
      call.cancel();
    }
    return call;
  }

  private Optional<InferStreamResponse> receive() {
    try {
      Optional<InferStreamResponse> part = hasBegun ? call.next(flight.deadline) : receiveFirst();
      hasBegun = true;
      if (part.isEmpty() && !isOver.getAndSet(true)) {
        flight.settled.complete(null);
      }
      return part;
    } catch (TensorLeaseException e) {
      checkOpen();
      throw isOver.getAndSet(true) ? e : flight.fail(e);
    }
  }

  /** A daemon that is going may refuse in place of the first answer. */
  private Optional<InferStreamResponse> receiveFirst() {
    try {
      return call.next(flight.deadline);
    } catch (TensorLeaseException e) {
      if (!e.isNotRun() || !Session.isSignOfGoing(e)) {
        throw e;
      }
      return flight.send(() -> start().next(flight.deadline));
    }
  }

  private void checkOpen() {
    if (isClosed) {
      throw new TensorLeaseException(Reason.REASON_CANCELLED, "this stream is closed")
          .afterSending();
    }
  }
}
