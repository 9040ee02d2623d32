package tensorlease;

import java.util.ArrayList;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;

/** A first-come, first-served queue for a fixed number of places. */
final class Turns {
  private final Set<Turn> waiting = new LinkedHashSet<>();
  private int free;

  Turns(int count) {
    free = count;
  }

  /** Joins the queue without waiting. */
  Turn join() {
    return join(1);
  }

  synchronized Turn join(int places) {
    Turn turn = new Turn(places, free < places || !waiting.isEmpty());
    if (turn.wasQueued) {
      waiting.add(turn);
    } else {
      free -= places;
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

  /** Ends a turn, and returns the next ones to run. */
  private synchronized List<Turn> remove(Turn turn) {
    if (!turn.isOver && !waiting.remove(turn)) {
      free += turn.places;
    }
    turn.isOver = true;
    List<Turn> next = new ArrayList<>();
    for (Turn first : waiting) {
      if (first.places > free) {
        break;
      }
      free -= first.places;
      next.add(first);
    }
    next.forEach(waiting::remove);
    return next;
  }

  /** A place in the queue. */
  final class Turn {
    final CompletableFuture<Void> come = new CompletableFuture<>();
    final boolean wasQueued;
    private final int places;
    private boolean isOver;

    private Turn(int places, boolean wasQueued) {
      this.places = places;
      this.wasQueued = wasQueued;
    }

    /** Ends the turn, or leaves the queue if it has yet to come. */
    void end() {
      remove(this).forEach(next -> next.come.complete(null));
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
