package tensorlease;

import static java.util.concurrent.CompletableFuture.delayedExecutor;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static tensorlease.v1.TensorLeaseServiceGrpc.getReleaseMethod;
import static tensorlease.v1.TensorLeaseServiceGrpc.getSettleMethod;

import io.grpc.MethodDescriptor;
import java.util.EnumSet;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Predicate;
import java.util.function.Supplier;
import tensorlease.Turns.Turn;
import tensorlease.v1.Reason;
import tensorlease.v1.ReleaseRequest;
import tensorlease.v1.SessionOpened;
import tensorlease.v1.SettleRequest;

/** One session: the token, and the leases and requests that go with it. It may be resumed often. */
final class Session {
  private static final String NEXT_DAEMON = "the next daemon";
  private static final Set<Reason> SIGNS_OF_GOING =
      EnumSet.of(
          Reason.REASON_DAEMON_UNAVAILABLE,
          Reason.REASON_SHUTTING_DOWN,
          Reason.REASON_SESSION_UNKNOWN);

  private static final Executor IN_A_MOMENT = delayedExecutor(50, MILLISECONDS, Threads.BACKGROUND);

  /** How long a Settle keeps its place among the open calls, if those are running short. */
  private static final long CROWDED_SETTLE_MICROS = 100_000;

  /** A time without a daemon. It is over at the next one, or at the session's end. */
  private record Absence(TensorLeaseException why, CompletableFuture<Void> over) {}

  final Connection connection;
  final long id;
  final String token;
  final LeaseCache cache = new LeaseCache(this::release);

  private final AtomicLong numbers = new AtomicLong();
  private final AtomicInteger unsettled = new AtomicInteger();
  private volatile Absence absence;
  private volatile TensorLeaseException end;

  Session(Connection connection, SessionOpened opened) {
    this.connection = connection;
    this.id = opened.getSessionId();
    this.token = opened.getSession();
  }

  static boolean isSignOfGoing(TensorLeaseException error) {
    return SIGNS_OF_GOING.contains(error.reason());
  }

  long nextNumber() {
    return numbers.incrementAndGet();
  }

  synchronized void suspend(TensorLeaseException why) {
    if (end == null) {
      absence = new Absence(why, absence == null ? new CompletableFuture<>() : absence.over());
    }
  }

  synchronized void resume() {
    Absence past = absence;
    absence = null;
    if (past != null) {
      past.over().complete(null);
    }
  }

  synchronized void end(TensorLeaseException why) {
    if (end == null) {
      end = why;
      cache.close();
      resume();
    }
  }

  boolean hasEnded() {
    return end != null;
  }

  /** Throws if the session has ended. */
  void check() {
    if (end != null) {
      throw end.again();
    }
  }

  /** Starts a call, once the connection has a place for it. */
  <Q, R> Call<R> start(MethodDescriptor<Q, R> method, Supplier<Q> request, Deadline deadline) {
    Q message = request.get();
    Turn place = connection.callLimit().join(message);
    try {
      if (place.wasQueued) {
        deadline.get("a place among the connection's open calls", place.come);
        reach(null, deadline);
        message = request.get();
      }
      return startIn(place, method, message);
    } catch (RuntimeException | Error e) {
      place.end();
      throw e;
    }
  }

  /** Makes a call that may be made twice, to the next daemon if this one is gone or going. */
  <Q, R> R call(MethodDescriptor<Q, R> method, Supplier<Q> request, Deadline deadline) {
    return insist(() -> start(method, request, deadline).only(deadline), deadline);
  }

  /** As {@link #persist}, for what runs no model: it is safe to repeat, however it fails. */
  <T> T insist(Supplier<T> attempt, Deadline deadline) {
    try {
      return persist(attempt, e -> true, deadline);
    } catch (TensorLeaseException e) {
      throw deadline.quoteIn(e.beforeSending());
    }
  }

  /** Makes an attempt, and more if they fail with their daemon and it is safe to. */
  <T> T persist(Supplier<T> attempt, Predicate<TensorLeaseException> isSafe, Deadline deadline) {
    Deadline waitLimit = null;
    while (true) {
      reach(waitLimit, deadline);
      try {
        return attempt.get();
      } catch (TensorLeaseException e) {
        waitLimit = waitLimit == null ? Deadline.after(connection.reconnectWait()) : waitLimit;
        if (!isSignOfGoing(e) || !isSafe.test(e) || waitLimit.hasPassed()) {
          throw e;
        }
      }
      deadline.pause(NEXT_DAEMON);
    }
  }

  /** Waits for something that needs a daemon, unless there is none for too long. */
  void await(String what, Future<?> future, Deadline deadline) {
    long glance = 100_000_000;
    while (!future.isDone()) {
      reach(null, deadline);
      deadline.await(
          what, left -> Deadline.isDoneWithin(future, Math.min(left, glance)) || left > glance);
    }
  }

  /** Done when a request can touch no memory, or when no lease of this session can be used. */
  CompletableFuture<Void> settle(long number) {
    var request = SettleRequest.newBuilder().setSession(token).setNumber(number);
    // Requests to a hung model must not take every place from those that will settle.
    Supplier<SettleRequest> timed =
        () -> {
          boolean isCrowded = unsettled.get() > CallLimit.MOST_SETTLES / 2;
          return request.setTimeoutUs(isCrowded ? CROWDED_SETTLE_MICROS : 0).build();
        };
    unsettled.incrementAndGet();
    return tell(getSettleMethod(), timed, error -> true)
        .handle((result, failure) -> unsettled.decrementAndGet())
        .thenApply(count -> null);
  }

  /** Gives a lease back without waiting. */
  void release(long leaseId) {
    var request = ReleaseRequest.newBuilder().setSession(token).setLeaseId(leaseId).build();
    tell(getReleaseMethod(), () -> request, Session::isPassing);
  }

  /** Whether a call that gives something back should be made again. */
  static boolean isPassing(TensorLeaseException error) {
    return isSignOfGoing(error) || error.reason() == Reason.REASON_LIMIT_EXCEEDED;
  }

  /**
   * Makes a call that must reach a daemon, with no thread waiting for it. While the session lasts,
   * it is made again after each error that {@code isPassing}.
   */
  <Q, R> CompletableFuture<R> tell(
      MethodDescriptor<Q, R> method,
      Supplier<Q> request,
      Predicate<TensorLeaseException> isPassing) {
    Message<Q, R> message = new Message<>(method, request, isPassing);
    message.send();
    return message.answer;
  }

  private <Q, R> Call<R> startIn(Turn place, MethodDescriptor<Q, R> method, Q request) {
    Call<R> call = connection.start(method, request);
    call.closed.thenRun(place::end);
    return call;
  }

  /** Waits until a daemon has this session. A null {@code since} begins the wait for one now. */
  void reach(Deadline since, Deadline deadline) {
    for (Absence now = absence; now != null; now = absence) {
      since = since == null ? Deadline.after(connection.reconnectWait()) : since;
      long waitLimit = since.nanosLeft();
      if (waitLimit <= 0) {
        throw now.why().again();
      }
      Future<?> over = now.over();
      deadline.await(
          NEXT_DAEMON,
          left -> Deadline.isDoneWithin(over, Math.min(left, waitLimit)) || left > waitLimit);
    }
    check();
    if (Thread.currentThread().isInterrupted()) {
      throw new TensorLeaseException(Reason.REASON_CANCELLED, "the call was cancelled");
    }
  }

  /** The tries of one {@link #tell}. */
  private final class Message<Q, R> {
    private final CompletableFuture<R> answer = new CompletableFuture<>();
    private final MethodDescriptor<Q, R> method;
    private final Supplier<Q> request;
    private final Predicate<TensorLeaseException> isPassing;

    Message(
        MethodDescriptor<Q, R> method,
        Supplier<Q> request,
        Predicate<TensorLeaseException> isPassing) {
      this.method = method;
      this.request = request;
      this.isPassing = isPassing;
    }

    void send() {
      Q message = request.get();
      Turn place = connection.callLimit().join(message);
      Runnable start =
          () -> {
            Call<R> call = startIn(place, method, message);
            call.closed.thenRunAsync(() -> hear(call), Threads.BACKGROUND);
          };
      if (place.wasQueued) {
        place.come.thenRunAsync(start, Threads.BACKGROUND);
      } else {
        start.run();
      }
    }

    private void hear(Call<R> call) {
      try {
        answer.complete(call.only(Deadline.NEVER));
      } catch (TensorLeaseException e) {
        Absence now = absence;
        if (hasEnded() || !isPassing.test(e)) {
          answer.completeExceptionally(e);
        } else if (now == null) {
          IN_A_MOMENT.execute(this::send);
        } else {
          now.over().thenRunAsync(this::send, Threads.BACKGROUND);
        }
      }
    }
  }
}
