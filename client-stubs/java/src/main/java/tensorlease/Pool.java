package tensorlease;

import java.time.Duration;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import tensorlease.Turns.Turn;
import tensorlease.v1.Reason;

/**
 * A fixed number of leases of one layout, which concurrent callers take turns with.
 *
 * <p>A lease returns to the pool when it is closed and its request has settled. It is replaced if
 * it was lost, if the model was reloaded, or if it {@linkplain Lease#input gave out a buffer}.
 */
public final class Pool implements AutoCloseable {
  private final Model model;
  private final Layout layout;
  private final Turns turns;
  private final Deque<Lease> idle = new ArrayDeque<>();
  private final CompletableFuture<Void> closed = new CompletableFuture<>();

  Pool(Model model, int size, Layout layout) {
    if (size < 1) {
      throw new TensorLeaseException(
          Reason.REASON_INVALID_REQUEST, "a pool needs at least one lease, not " + size);
    }
    this.model = model;
    this.layout = layout;
    this.turns = new Turns(size);
    try {
      for (int count = 0; count < size; count++) {
        idle.add(model.plans.lease(layout, Deadline.NEVER));
      }
    } catch (TensorLeaseException e) {
      close();
      throw e;
    }
  }

  /** Waits for a lease, first come first served. It is zeroed, and has its largest shapes. */
  public Lease acquire() {
    return acquireBy(Deadline.NEVER);
  }

  /** As {@link #acquire()}, but fails with {@code TIMEOUT} after this long. */
  public Lease acquire(Duration timeout) {
    return acquireBy(Deadline.after(timeout));
  }

  /** As {@link #acquire()}, without waiting. */
  public CompletableFuture<Lease> acquireAsync() {
    Turn turn = turns.join();
    CompletableFuture<?> woken = CompletableFuture.anyOf(turn.come, closed);
    // Waiters could use up the client's executor, which the leases' users need to finish.
    return Threads.async(
        work -> model.client.whenDoneOrHindered(woken, work),
        Deadline.NEVER,
        () -> take(turn, woken, Deadline.NEVER).zeroed(Deadline.NEVER));
  }

  /** Gives back the idle leases, and the others as they are closed. Waiting callers fail. */
  @Override
  public synchronized void close() {
    closed.complete(null);
    idle.forEach(Lease::close);
    idle.clear();
  }

  private Lease acquireBy(Deadline deadline) {
    Turn turn = turns.join();
    return take(turn, CompletableFuture.anyOf(turn.come, closed), deadline).zeroed(deadline);
  }

  private Lease take(Turn turn, CompletableFuture<?> woken, Deadline deadline) {
    try {
      // Only the next daemon can say which leases were lost.
      model.client.await("a lease of the pool", woken, deadline);
      Lease lease = takeFit(deadline).orElseGet(() -> model.plans.lease(layout, deadline));
      var plan = lease.tensors.plan;
      lease.region.whenFree(
          free -> takeBack(turn, free.map(region -> new Lease(model, plan, region))));
      return lease;
    } catch (RuntimeException e) {
      turn.end();
      // Otherwise it would stay among the dependents of `closed`.
      woken.cancel(false);
      throw e;
    }
  }

  private Optional<Lease> takeFit(Deadline deadline) {
    Lease lease = takeIdle();
    if (lease != null
        && (model.plans.isOutdated(lease, layout, deadline) || !lease.region.isSound())) {
      lease.close();
      return Optional.empty();
    }
    return Optional.ofNullable(lease);
  }

  private synchronized Lease takeIdle() {
    if (closed.isDone()) {
      throw new TensorLeaseException(Reason.REASON_LEASE_UNKNOWN, "this pool is closed");
    }
    return idle.pollFirst();
  }

  private synchronized void takeBack(Turn turn, Optional<Lease> lease) {
    lease.ifPresent(closed.isDone() ? Lease::close : idle::addFirst);
    turn.end();
  }
}
