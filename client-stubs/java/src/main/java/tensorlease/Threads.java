package tensorlease;

import java.lang.ref.Cleaner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.ForkJoinPool;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;

/** The library's own threads, none of which keeps the JVM alive. */
final class Threads {
  private static final int SHARED_THREADS = 32;

  /** For work that may wait for other work, and so must not queue. */
  static final Executor BACKGROUND = Executors.newCachedThreadPool(Threads::newThread);

  /** Packs the requests of futures, and waits for their leases. */
  static final ThreadPoolExecutor SHARED =
      new ThreadPoolExecutor(
          SHARED_THREADS,
          SHARED_THREADS,
          1,
          TimeUnit.MINUTES,
          new LinkedBlockingQueue<>(),
          Threads::newThread);

  /** Completes those futures. It adds a thread while a callback waits for another future. */
  static final Executor COMPLETING = new ForkJoinPool(SHARED_THREADS);

  /** For brief work only. */
  static final ScheduledThreadPoolExecutor TIMER =
      new ScheduledThreadPoolExecutor(1, Threads::newThread);

  static final Cleaner CLEANER = Cleaner.create();

  static {
    SHARED.allowCoreThreadTimeOut(true);
    TIMER.setRemoveOnCancelPolicy(true);
  }

  private Threads() {}

  private static Thread newThread(Runnable work) {
    Thread thread = new Thread(work, "tensorlease");
    thread.setDaemon(true);
    return thread;
  }

  /**
   * Makes a blocking call elsewhere. If the future is cancelled or times out, so is the call. If
   * that happens or the deadline passes before the executor begins it, it runs on a thread of ours.
   */
  static <T> CompletableFuture<T> async(Executor executor, Deadline deadline, Supplier<T> call) {
    return begin(executor, deadline, caller -> CompletableFuture.completedFuture(call.get()));
  }

  /**
   * As {@link #async}, for a call that blocks only until it is sent. It gets the caller's future.
   */
  static <T> CompletableFuture<T> begin(
      Executor executor, Deadline deadline, UnaryOperator<CompletableFuture<T>> call) {
    CompletableFuture<T> future = new CompletableFuture<>();
    Interruptible<CompletableFuture<T>> work = new Interruptible<>(() -> call.apply(future));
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

  private static <T> void complete(
      CompletableFuture<T> future, Interruptible<CompletableFuture<T>> work) {
    try {
      work.get()
          .whenComplete(
              (result, failure) -> {
                if (failure != null) {
                  future.completeExceptionally(causeOf(failure));
                } else if (!future.complete(result) && result instanceof Lease unclaimed) {
                  unclaimed.close();
                }
              });
    } catch (RuntimeException | Error e) {
      future.completeExceptionally(e);
    }
  }

  static Throwable causeOf(Throwable failure) {
    return failure instanceof CompletionException ? failure.getCause() : failure;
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
