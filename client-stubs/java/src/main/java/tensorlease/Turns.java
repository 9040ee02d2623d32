package tensorlease;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.function.Function;

/** Puts the uses of one thing in the order of their calls, whichever thread then runs them. */
final class Turns {
  private CompletableFuture<Void> last = CompletableFuture.completedFuture(null);

  /** Done when every turn that has been taken so far is over. */
  synchronized CompletableFuture<Void> last() {
    return last;
  }

  <T> T run(Function<Turn, T> use) {
    return take().run(use);
  }

  <T> CompletableFuture<T> runAsync(Executor executor, Function<Turn, T> use) {
    Turn turn = take();
    try {
      return Threads.async(executor, () -> turn.run(use));
    } catch (RuntimeException rejected) {
      return turn.run(unused -> CompletableFuture.failedFuture(rejected));
    }
  }

  private synchronized Turn take() {
    Turn turn = new Turn(last);
    last = turn.over;
    return turn;
  }

  /** A place in the queue. It is over after the one before, even if its user stops waiting. */
  static final class Turn {
    final CompletableFuture<Void> before;
    private final CompletableFuture<Void> over = new CompletableFuture<>();
    private CompletableFuture<?> lastsUntil;

    private Turn(CompletableFuture<Void> before) {
      this.before = before;
      this.lastsUntil = before;
    }

    /** Makes a turn that has begun outlast its user. */
    void extendUntil(CompletableFuture<?> done) {
      lastsUntil = CompletableFuture.allOf(lastsUntil, done);
    }

    private <T> T run(Function<Turn, T> use) {
      try {
        return use.apply(this);
      } finally {
        if (lastsUntil.isDone()) {
          over.complete(null);
        } else {
          // On another thread, or a long line of abandoned turns would overflow the stack.
          lastsUntil.whenCompleteAsync(
              (result, failure) -> over.complete(null), Threads.BACKGROUND);
        }
      }
    }
  }
}
