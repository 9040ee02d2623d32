package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getReleaseMethod;
import static tensorlease.v1.TensorLeaseServiceGrpc.getSettleMethod;

import io.grpc.MethodDescriptor;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Predicate;
import java.util.function.Supplier;
import tensorlease.v1.Reason;
import tensorlease.v1.ReleaseRequest;
import tensorlease.v1.SessionOpened;
import tensorlease.v1.SettleRequest;

/** A session's token, leases and requests. It may be resumed many times. */
final class Session {
  /** How often a waiting caller looks whether there is still a daemon. */
  static final long GLANCE_NANOS = 100_000_000;

  /** How long a Settle stays open before it makes way for others that are queued. */
  private static final long CROWDED_SETTLE_MICROS = 100_000;

  final Connection connection;
  final long id;
  final String token;
  final LeaseCache cache = new LeaseCache(this::release);
  final ScratchLeases scratch = new ScratchLeases(this);

  private final AtomicInteger unsettled = new AtomicInteger();

  /** Why there is no daemon just now, if there is none. */
  private volatile TensorLeaseException absence;

  private volatile TensorLeaseException end;

  Session(Connection connection, SessionOpened opened) {
    this.connection = connection;
    this.id = opened.getSessionId();
    this.token = opened.getSession();
  }

  void suspend(TensorLeaseException why) {
    absence = why;
  }

  void resume() {
    absence = null;
  }

  synchronized void end(TensorLeaseException why) {
    if (end == null) {
      end = why;
      cache.close();
    }
  }

  boolean hasEnded() {
    return end != null;
  }

  /** Why no call can be made now, or null. */
  TensorLeaseException obstacle() {
    return end == null ? absence : end;
  }

  /** Throws if the session has ended. */
  void check() {
    if (end != null) {
      throw end.again();
    }
  }

  /** Makes an idempotent call, and retries it if the daemon restarts. */
  <Q, R> R call(MethodDescriptor<Q, R> method, Supplier<Q> request, Deadline deadline) {
    return call(method, request, deadline, deadline);
  }

  /** The same, for a call that must be sent by one deadline and answered by another. */
  <Q, R> R call(
      MethodDescriptor<Q, R> method, Supplier<Q> request, Deadline sendBy, Deadline answerBy) {
    try {
      Exchange<Q, R> exchange =
          new Exchange<>(this, method, request, sendBy, e -> e.isForNextDaemon());
      return exchange.start().await(answerBy).only(Deadline.NEVER);
    } catch (TensorLeaseException e) {
      throw e.beforeSending();
    }
  }

  /** Waits for something that needs a daemon, unless there is none for too long. */
  void await(String what, Future<?> future, Deadline deadline) {
    while (!future.isDone()) {
      reach(deadline);
      deadline.await(
          () -> what,
          left ->
              Deadline.isDoneWithin(future, Math.min(left, GLANCE_NANOS)) || left > GLANCE_NANOS);
    }
  }

  /** Done when a request can touch no memory, or when no lease of this session can be used. */
  CompletableFuture<Void> settle(long number) {
    var request = SettleRequest.newBuilder().setSession(token).setNumber(number);
    // Settles for a hung model must not block those that can finish.
    Supplier<SettleRequest> timed =
        () -> {
          boolean isCrowded = unsettled.get() > CallLimit.MOST_OPEN_SETTLES / 2;
          return request.setTimeoutUs(isCrowded ? CROWDED_SETTLE_MICROS : 0).build();
        };
    unsettled.incrementAndGet();
    return tell(getSettleMethod(), timed, error -> true).thenRun(unsettled::decrementAndGet);
  }

  /** Gives a lease back without waiting. */
  void release(long leaseId) {
    var request = ReleaseRequest.newBuilder().setSession(token).setLeaseId(leaseId).build();
    tell(getReleaseMethod(), () -> request, Session::isPassing);
  }

  /** Whether a call that gives something back should be made again. */
  static boolean isPassing(TensorLeaseException error) {
    return error.isForNextDaemon() || error.reason() == Reason.REASON_LIMIT_EXCEEDED;
  }

  /**
   * Makes a call that must reach a daemon, with no thread waiting for it. While the session lasts,
   * it is made again after each error that {@code isPassing}.
   */
  <Q, R> CompletableFuture<?> tell(
      MethodDescriptor<Q, R> method,
      Supplier<Q> request,
      Predicate<TensorLeaseException> isPassing) {
    Exchange<Q, R> exchange = new Exchange<>(this, method, request, Deadline.BACKGROUND, isPassing);
    return exchange.start().whenOver(new CompletableFuture<>());
  }

  /** Waits until a daemon has this session. */
  void reach(Deadline deadline) {
    Deadline waitLimit = Deadline.after(connection.reconnectWait());
    for (var why = obstacle(); why != null; why = obstacle()) {
      if (why == end || waitLimit.hasPassed()) {
        throw why.again();
      }
      deadline.pause("the next daemon");
    }
    if (Thread.currentThread().isInterrupted()) {
      throw TensorLeaseException.cancelled();
    }
  }
}
