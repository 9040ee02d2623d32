package tensorlease;

import java.lang.ref.Cleaner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.function.Supplier;

/** The library's own threads, none of which keeps the JVM alive. */
final class Threads {
  static final Executor BACKGROUND = Executors.newCachedThreadPool(Threads::newThread);
  static final Cleaner CLEANER = Cleaner.create();

  private Threads() {}

  static Thread newThread(Runnable work) {
    Thread thread = new Thread(work, "tensorlease");
    thread.setDaemon(true);
    return thread;
  }

  /** Makes a blocking call elsewhere. If the future is cancelled or times out, so is the call. */
  static <T> CompletableFuture<T> async(Executor executor, Supplier<T> call) {
    Interruptible<T> work = new Interruptible<>(call);
    CompletableFuture<T> future = new CompletableFuture<>();
    future.whenComplete((result, failure) -> work.interrupt());
    executor.execute(
        () -> {
          try {
            T result = work.get();
            if (!future.complete(result) && result instanceof Lease unclaimed) {
              unclaimed.close();
            }
          } catch (RuntimeException | Error e) {
            future.completeExceptionally(e);
          }
        });
    return future;
  }

  /** Unlike a {@code FutureTask}, it runs even if it is cancelled first, and so can clean up. */
  private static final class Interruptible<T> {
    private final Supplier<T> call;
    private Thread runner;
    private boolean isInterrupted;

    Interruptible(Supplier<T> call) {
      this.call = call;
    }

    T get() {
      setRunner(Thread.currentThread());
      try {
        return call.get();
      } finally {
        setRunner(null);
        Thread.interrupted();
      }
    }

    synchronized void interrupt() {
      isInterrupted = true;
      if (runner != null) {
        runner.interrupt();
      }
    }

    private synchronized void setRunner(Thread thread) {
      runner = thread;
      if (isInterrupted) {
        interrupt();
      }
    }
  }
}
