package tensorlease;

import java.util.LinkedHashSet;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;

/** A first-come, first-served queue that admits a fixed number of users at a time. */
final class Turns {
  private final Set<Turn> waiting = new LinkedHashSet<>();
  private int free;

  Turns(int count) {
    free = count;
  }

  /** Joins the queue without waiting. */
  synchronized Turn join() {
    Turn turn = new Turn(free == 0);
    if (turn.wasQueued) {
      waiting.add(turn);
    } else {
      free--;
      turn.come.complete(null);
    }
    return turn;
  }

  /** Joins the queue, and leaves it after {@code use}, which must itself wait for its turn. */
  <T> T run(Function<Turn, T> use) {
    return join().run(use);
  }

  /**
   * As {@link #run}, but takes a thread only once the turn has come or the deadline has passed. It
   * uses the library's threads, since the caller's executor might starve the earlier turns.
   */
  <T> CompletableFuture<T> runAsync(Deadline deadline, Function<Turn, T> use) {
    Turn turn = join();
    return Threads.async(
        work -> turn.come.thenRunAsync(work, Threads.BACKGROUND), deadline, () -> turn.run(use));
  }

  /** Ends a turn, and returns the next one to run, or null. */
  private synchronized Turn remove(Turn turn) {
    boolean wasOver = turn.isOver;
    turn.isOver = true;
    if (wasOver || waiting.remove(turn)) {
      return null;
    }
    if (waiting.isEmpty()) {
      free++;
      return null;
    }
    Turn next = waiting.iterator().next();
    waiting.remove(next);
    return next;
  }

  /** A place in the queue. */
  final class Turn {
    final CompletableFuture<Void> come = new CompletableFuture<>();
    final boolean wasQueued;
    private boolean isOver;

    private Turn(boolean wasQueued) {
      this.wasQueued = wasQueued;
    }

    /** Ends the turn, or leaves the queue if it has yet to come. */
    void end() {
      Turn next = remove(this);
      if (next != null) {
        next.come.complete(null);
      }
    }

    /** Ends the turn after {@code use}. */
    <T> T run(Function<Turn, T> use) {
      try {
        return use.apply(this);
      } finally {
        end();
      }
    }
  }
}
