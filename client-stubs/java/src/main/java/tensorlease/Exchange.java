package tensorlease;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.grpc.MethodDescriptor;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.function.Predicate;
import java.util.function.Supplier;
import tensorlease.Turns.Turn;

/**
 * A call, until its first response. It waits for a daemon and for the limit on open calls, and is
 * sent to the next daemon if necessary. None of that needs a thread.
 */
final class Exchange<Q, R> {
  private final CompletableFuture<Call<R>> answered = new CompletableFuture<>();
  private final Session session;
  private final MethodDescriptor<Q, R> method;
  private final Supplier<Q> request;
  private final Deadline deadline;
  private final Predicate<TensorLeaseException> isRepeated;

  /** Until when it waits for the next daemon, once it has had to. */
  private Deadline waitLimit;

  private Turn place;

  /** Null unless a daemon may have received it. */
  private Call<R> call;

  private boolean isOver;

  /**
   * With {@link Deadline#BACKGROUND} it waits for a daemon for as long as the session lasts, and is
   * sent once even after that.
   */
  Exchange(
      Session session,
      MethodDescriptor<Q, R> method,
      Supplier<Q> request,
      Deadline deadline,
      Predicate<TensorLeaseException> isRepeated) {
    this.session = session;
    this.method = method;
    this.request = request;
    this.deadline = deadline;
    this.isRepeated = isRepeated;
  }

  Exchange<Q, R> start() {
    if (!isInBackground() && Thread.currentThread().isInterrupted()) {
      giveUp(TensorLeaseException.cancelled());
    } else {
      attempt();
    }
    return this;
  }

  /** Waits for the first answer. If {@code limit} passes first, the call is given up. */
  Call<R> await(Deadline limit) {
    try {
      limit.withGrace().await(this::awaited, left -> Deadline.isDoneWithin(answered, left));
    } catch (TensorLeaseException e) {
      giveUp(e);
    }
    return Deadline.NEVER.get("an answer", answered);
  }

  /**
   * Completes once {@link #await} would not block. Cancels the call if {@code caller} does first.
   */
  CompletableFuture<?> whenOver(CompletableFuture<?> caller) {
    caller.whenComplete(
        (result, failure) -> {
          if (!answered.isDone()) {
            giveUp(TensorLeaseException.cancelled());
          }
        });
    if (deadline.isLimited()) {
      Runnable expire = () -> giveUp(deadline.missed(awaited()));
      Future<?> timer =
          Threads.TIMER.schedule(expire, deadline.withGrace().nanosLeft(), NANOSECONDS);
      answered.whenComplete((result, failure) -> timer.cancel(false));
    }
    return answered.handle((result, failure) -> null);
  }

  /** Cancels the call, also after its first answer. */
  void giveUp(TensorLeaseException why) {
    Call<R> sent;
    synchronized (this) {
      isOver = true;
      sent = call;
      if (place != null) {
        place.end();
      }
    }
    answered.completeExceptionally(sent == null ? why : why.afterSending());
    if (sent != null) {
      sent.cancel();
    }
  }

  private boolean isInBackground() {
    return deadline == Deadline.BACKGROUND;
  }

  private synchronized String awaited() {
    if (call != null) {
      return "the daemon at " + session.connection.socket();
    }
    return place == null ? "the next daemon" : "a place among the connection's open calls";
  }

  private void attempt() {
    TensorLeaseException obstacle = session.obstacle();
    if (obstacle == null || (isInBackground() && session.hasEnded())) {
      send();
    } else if (session.hasEnded()) {
      giveUp(session.obstacle().again());
    } else {
      attemptLater(obstacle);
    }
  }

  private void attemptAgain() {
    if (deadline.hasPassed()) {
      giveUp(deadline.missed(awaited()));
    } else if (!answered.isDone()) {
      attempt();
    }
  }

  private void attemptLater(TensorLeaseException why) {
    waitLimit = waitLimit == null ? Deadline.after(session.connection.reconnectWait()) : waitLimit;
    if (waitLimit.hasPassed() && !isInBackground()) {
      giveUp(why.again());
    } else {
      Threads.TIMER.schedule(this::attemptAgain, Deadline.RETRY_PAUSE.toNanos(), NANOSECONDS);
    }
  }

  private void send() {
    Call<R> sent;
    synchronized (this) {
      if (isOver) {
        return;
      }
      Q message = request.get();
      if (place == null && (place = session.connection.callLimit().join(message)).wasQueued) {
        place.come.thenRunAsync(this::attemptAgain, Threads.TIMER);
        return;
      }
      sent = call = session.connection.start(method, message);
      sent.closed.thenRun(place::end);
      place = null;
    }
    sent.begun.thenAccept(failure -> hear(sent, failure));
  }

  private void hear(Call<R> sent, TensorLeaseException failure) {
    if (failure == null) {
      answered.complete(sent);
    } else if (!isRepeated.test(failure) || (isInBackground() && session.hasEnded())) {
      answered.completeExceptionally(deadline.quoteIn(failure));
    } else {
      synchronized (this) {
        call = null;
      }
      attemptLater(failure);
    }
  }
}
