package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getReleaseMethod;
import static tensorlease.v1.TensorLeaseServiceGrpc.getSettleMethod;

import io.grpc.MethodDescriptor;
import java.util.EnumSet;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Predicate;
import java.util.function.Supplier;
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

  /** A time without a daemon. It is over at the next one, or at the session's end. */
  private record Absence(TensorLeaseException why, CompletableFuture<Void> over) {}

  final Daemon daemon;
  final long id;
  final String token;
  final Stock stock = new Stock(this::release);

  private final AtomicLong numbers = new AtomicLong();
  private volatile Absence absence;
  private volatile TensorLeaseException end;

  Session(Daemon daemon, SessionOpened opened) {
    this.daemon = daemon;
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
      stock.close();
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

  /** Makes a call that may be made twice, to the next daemon if this one is gone or going. */
  <Q, R> R call(MethodDescriptor<Q, R> method, Supplier<Q> request, Deadline deadline) {
    return insist(() -> daemon.start(method, request.get()).only(deadline), deadline);
  }

  /** As {@link #persist}, for what runs no model: it is safe to repeat, however it fails. */
  <T> T insist(Supplier<T> attempt, Deadline deadline) {
    try {
      return persist(attempt, e -> true, deadline);
    } catch (TensorLeaseException e) {
      throw e.beforeSending();
    }
  }

  /** Makes an attempt, and more if they fail with their daemon and it is safe to. */
  <T> T persist(Supplier<T> attempt, Predicate<TensorLeaseException> isSafe, Deadline deadline) {
    Deadline patience = null;
    while (true) {
      reach(patience, deadline);
      try {
        return attempt.get();
      } catch (TensorLeaseException e) {
        patience = patience == null ? Deadline.after(daemon.reconnectWait()) : patience;
        if (!isSignOfGoing(e) || !isSafe.test(e) || patience.hasPassed()) {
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

  /** Waits until a request can touch no memory, or until no lease of this session can be used. */
  void settle(long number) {
    var request = SettleRequest.newBuilder().setSession(token).setNumber(number).build();
    while (!hasEnded()) {
      try {
        // These are for outputs whose response never reached us.
        call(getSettleMethod(), () -> request, Deadline.NEVER)
            .getLeaseIdsList()
            .forEach(this::release);
        return;
      } catch (TensorLeaseException e) {
        Deadline.NEVER.pause(NEXT_DAEMON);
      }
    }
  }

  /** Gives a lease back without waiting. If that fails, resuming the session finds it. */
  void release(long leaseId) {
    var request = ReleaseRequest.newBuilder().setSession(token).setLeaseId(leaseId).build();
    daemon.start(getReleaseMethod(), request);
  }

  private void reach(Deadline since, Deadline deadline) {
    for (Absence now = absence; now != null; now = absence) {
      since = since == null ? Deadline.after(daemon.reconnectWait()) : since;
      long patience = since.nanosLeft();
      if (patience <= 0) {
        throw now.why().again();
      }
      Future<?> over = now.over();
      deadline.await(
          NEXT_DAEMON,
          left -> Deadline.isDoneWithin(over, Math.min(left, patience)) || left > patience);
    }
    check();
    if (Thread.currentThread().isInterrupted()) {
      throw new TensorLeaseException(Reason.REASON_CANCELLED, "the call was cancelled");
    }
  }
}
