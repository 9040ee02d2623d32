package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getInferMethod;

import io.grpc.MethodDescriptor;
import java.nio.ByteBuffer;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import java.util.function.Supplier;
import tensorlease.v1.InferRequest;
import tensorlease.v1.InferResponse;
import tensorlease.v1.Slice;

/** A request that has been sent and has not settled. It holds its memory until then. */
final class PendingRequest {
  /** The largest {@code inline_limit}, which keeps the daemon from making leases for outputs. */
  private static final long NO_LIMIT = -1;

  final Session session;
  final Deadline deadline;
  final CompletableFuture<Void> settled = new CompletableFuture<>();

  private final InferRequest.Builder request;
  private final Region region;
  private long roomWanted;

  /**
   * {@code region} is null if every tensor travels inline. If {@code request} names a session, its
   * previous step was sent in that one.
   */
  PendingRequest(Session session, InferRequest.Builder request, Region region, Deadline deadline) {
    this.session = session;
    this.deadline = deadline;
    if (!request.getSession().isEmpty() && !request.getSession().equals(session.token)) {
      // A shared sequence outlasts its session, but the numbers of its steps do not.
      request.clearPreviousStep();
    }
    this.request = request.setSession(session.token).setInlineLimit(NO_LIMIT);
    if (!isStep()) {
      request.setNumber(session.connection.numbers().incrementAndGet());
    }
    this.region = region;
    if (region != null) {
      settled.thenRun(region.hold()::letGo);
    }
  }

  /** A step has already been numbered by its sequence. */
  boolean isStep() {
    return request.hasSequence();
  }

  Exchange<InferRequest, InferResponse> send() {
    return send(getInferMethod(), Function.identity());
  }

  /** Sends the request. It is sent again only if a daemon refused it while shutting down. */
  <Q, R> Exchange<Q, R> send(MethodDescriptor<Q, R> method, Function<InferRequest, Q> wrap) {
    Supplier<Q> timed = () -> wrap.apply(request.setTimeoutUs(deadline.micros()).build());
    return new Exchange<>(
            session, method, timed, deadline, e -> e.isForNextDaemon() && e.isNotRun())
        .start();
  }

  /** No thread waits for the answer. The request is cancelled if {@code caller} is done first. */
  CompletableFuture<Result> sendAsync(
      CompletableFuture<?> caller, Function<Exchange<?, InferResponse>, Result> read) {
    var exchange = send();
    return exchange
        .whenOver(caller)
        .thenApplyAsync(over -> read.apply(exchange), Threads.COMPLETING);
  }

  /** Waits for the result. {@code find} gives the outputs that lie in its region. */
  Result result(Exchange<?, InferResponse> exchange, Function<Slice, Content> find) {
    InferResponse response;
    try {
      response = exchange.await(deadline).only(Deadline.NEVER);
    } catch (TensorLeaseException e) {
      throw fail(e);
    }
    roomWanted = response.getOutputRoomWanted();
    try {
      return Result.of(response, find);
    } catch (TensorLeaseException e) {
      throw region.explain(e).afterRunning();
    } finally {
      settled.complete(null);
    }
  }

  /** The room that its outputs wanted, once it has run. */
  long roomWanted() {
    return roomWanted;
  }

  /** Copies an output out of its region. */
  ByteBuffer copy(Slice slice) {
    return region.copy(slice, deadline);
  }

  /** Starts settling a request that failed, and returns the exception to throw. */
  TensorLeaseException fail(TensorLeaseException error) {
    TensorLeaseException explained = region == null ? error : region.explain(error);
    if (error.isSettled()) {
      settled.complete(null);
    } else {
      abandon();
    }
    return explained;
  }

  /** A step is settled even without memory, so that it cannot arrive late. */
  void abandon() {
    if (region == null && !isStep()) {
      settled.complete(null);
    } else {
      session.settle(request.getNumber()).thenRun(() -> settled.complete(null));
    }
  }
}
