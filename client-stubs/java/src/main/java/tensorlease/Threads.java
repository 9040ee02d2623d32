package tensorlease;

import java.lang.ref.Cleaner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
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

  /**
   * Makes a blocking call elsewhere. If the future is cancelled or times out, so is the call. If
   * that happens or the deadline passes before the executor begins it, it runs on a thread of ours.
   */
  static <T> CompletableFuture<T> async(Executor executor, Deadline deadline, Supplier<T> call) {
    Interruptible<T> work = new Interruptible<>(call);
    CompletableFuture<T> future = new CompletableFuture<>();
    CompletableFuture<Boolean> isInTime = new CompletableFuture<>();
    executor.execute(
        () -> {
          if (isInTime.complete(true)) {
            complete(future, work);
          }
        });
    isInTime.thenAccept(
        hasBegun -> {
          if (!hasBegun) {
            BACKGROUND.execute(() -> complete(future, work));
          }
        });
    if (deadline.isLimited()) {
      isInTime.completeOnTimeout(false, deadline.nanosLeft(), TimeUnit.NANOSECONDS);
    }
    future.whenComplete(
        (result, failure) -> {
          work.interrupt();
          isInTime.complete(false);
        });
    return future;
  }

  private static <T> void complete(CompletableFuture<T> future, Interruptible<T> work) {
    try {
      T result = work.get();
      if (!future.complete(result) && result instanceof Lease unclaimed) {
        unclaimed.close();
      }
    } catch (RuntimeException | Error e) {
      future.completeExceptionally(e);
    }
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
