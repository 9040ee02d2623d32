import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;
import static tensorlease.v1.Reason.REASON_CANCELLED;
import static tensorlease.v1.Reason.REASON_SESSION_UNKNOWN;
import static tensorlease.v1.Reason.REASON_TIMEOUT;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.stream.IntStream;
import org.junit.After;
import org.junit.Test;
import tensorlease.Client;
import tensorlease.Layout;
import tensorlease.Lease;
import tensorlease.Model;
import tensorlease.Pool;
import tensorlease.Result;
import tensorlease.ResultStream;
import tensorlease.Sequence;
import tensorlease.Tensor;
import tensorlease.v1.MemoryKind;

/** Nothing waits for ever: not for a thread, a frozen daemon, a full connection or a reader. */
public final class WaitingTest extends WithClient {
  private static final int TOO_MANY_CALLS = 4200;
  private static final Map<String, Tensor> FOUR = Map.of("INPUT0", Tensor.of(new int[4]));
  private static final Map<String, Tensor> ENDLESS = Map.of("COUNT", Tensor.of(new int[] {-1}));

  private final ExecutorService oneThread = Executors.newSingleThreadExecutor(WaitingTest::daemon);

  /** Ends the executor's thread. */
  @After
  public void stopExecutor() {
    oneThread.shutdownNow();
  }

  @Test
  public void twoThreadsOnOneLeaseDoNotDeadlockOneThreadExecutors() throws Exception {
    // The first caller is held up as it hands its work over, so that the second overtakes it.
    var isHeldUp = new CompletableFuture<Void>();
    var isOvertaken = new CompletableFuture<Void>();
    Client.Builder builder =
        Client.builder()
            .executor(
                work -> {
                  if (isHeldUp.complete(null)) {
                    isOvertaken.join();
                  }
                  oneThread.execute(work);
                });
    try (Client own = builder.connect()) {
      Lease lease = own.model(echo.name()).lease(layout(4));
      var first = CompletableFuture.supplyAsync(lease::inferAsync);
      CompletableFuture.anyOf(isHeldUp, first).get();
      var second = lease.inferAsync();
      isOvertaken.complete(null);
      second.get();
      assertEquals("1", first.get().get().version());
    }
  }

  @Test
  public void theExecutorsOwnThreadMayUseLeasesAndSequences() throws Exception {
    try (Client own = Client.builder().executor(oneThread).connect()) {
      Lease lease = own.model(echo.name()).lease(layout(4));
      Sequence sequence = own.model("running_sums").sequence();
      var sum =
          oneThread.submit(
              () -> {
                lease.inferAsync();
                lease.infer();
                sequence.stepAsync(ONE, PLAIN);
                return sequence.step(ONE).get("OUTPUT0").toInts()[0];
              });
      assertEquals(2, (int) sum.get());
    }
  }

  @Test
  public void startsThatWaitForSlotsLeaveThreadsForTheHolder() throws Exception {
    try (Client own = Client.builder().executor(oneThread).connect()) {
      Model oneSlot = own.model("running_sum");
      Sequence holder = oneSlot.sequence();
      holder.step(ONE);
      var waiting = oneSlot.sequence().stepAsync(ONE, PLAIN.lastStep());
      assertEquals(2, holder.stepAsync(ONE, PLAIN.lastStep()).get().get("OUTPUT0").toInts()[0]);
      assertEquals(1, waiting.get().get("OUTPUT0").toInts()[0]);
    }
  }

  @Test
  public void requestsAndStartsWaitWithoutThreads() throws Exception {
    final int count = 300;
    Model slow = client.model("slow");
    Model oneSlot = client.model("running_sum");
    final int threads = Thread.activeCount();
    List<CompletableFuture<Result>> calls = new ArrayList<>();
    try (Sequence holder = oneSlot.sequence();
        Gate gate = new Gate()) {
      holder.step(ONE);
      for (int index = 0; index < count; index++) {
        calls.add(slow.inferAsync(FOUR, gate.options()));
        calls.add(oneSlot.sequence().stepAsync(ONE, PLAIN.lastStep()));
      }
      waitUntil(() -> session().getInFlight() == 2 * count);
      assertTrue(Thread.activeCount() < threads + count / 2);
    }
    calls.forEach(CompletableFuture::join);
  }

  @Test
  public void leasesAndPoolsWaitWithoutThreads() throws Exception {
    final int count = 100;
    Model slow = client.model("slow");
    final int threads = Thread.activeCount();
    List<CompletableFuture<?>> calls = new ArrayList<>();
    try (Pool pool = slow.pool(count, layout(4))) {
      try (Gate gate = new Gate()) {
        for (int index = 1; index <= count; index++) {
          Lease lease = pool.acquire();
          calls.add(lease.inferAsync(gate.options()).thenRun(lease::close));
          final int sent = index;
          waitUntil(() -> session().getInFlight() == sent);
        }
        for (int index = 0; index < count; index++) {
          calls.add(pool.acquireAsync().thenAccept(Lease::close));
        }
        assertTrue(Thread.activeCount() < threads + count / 2);
      }
      calls.forEach(CompletableFuture::join);
    }
  }

  @Test
  public void closingTheClientFailsFuturesThatWaitForPools() {
    CompletableFuture<Lease> waiter;
    Lease held;
    try (Client own = Client.builder().connect()) {
      Pool pool = own.model(echo.name()).pool(1, layout(4));
      held = pool.acquire();
      waiter = pool.acquireAsync();
    }
    assertFails(REASON_SESSION_UNKNOWN, waiter);
    held.close();
  }

  @Test
  public void timeoutsHoldWhileTheExecutorIsBusy() throws Exception {
    try (Client own = Client.builder().executor(oneThread).connect();
        Gate gate = new Gate()) {
      Model slow = own.model("slow");
      slow.inferAsync(FOUR, gate.options());
      assertFails(REASON_TIMEOUT, slow.inferAsync(FOUR, HASTY));
    }
  }

  @Test
  public void everyWaitEndsWhileTheDaemonIsFrozen() throws Exception {
    Duration moment = Duration.ofMillis(50);
    Layout onGpu = Layout.defaults().memory(MemoryKind.MEMORY_KIND_CUDA);
    int daemon = status().getPid();
    try (Pool pool = client.model("slow").pool(1, onGpu)) {
      pool.acquire().close();
      signal("STOP", daemon);
      try {
        assertFails(REASON_TIMEOUT, () -> client.waitUntilReady("slow", moment));
        assertFails(REASON_TIMEOUT, () -> Client.builder().waitUpTo(moment).connect());
        assertFails(REASON_TIMEOUT, () -> pool.acquire(moment));
      } finally {
        signal("CONT", daemon);
      }
      pool.acquire().close();
    }
  }

  @Test
  public void streamsStopWhenTheirReaderIsInterruptedOrThrows() throws Exception {
    Model repeat = client.model("repeat");
    ResultStream interrupted = repeat.stream(ENDLESS);
    interrupted.next();
    Thread.currentThread().interrupt();
    assertFails(REASON_CANCELLED, interrupted::next);
    assertTrue(Thread.interrupted());
    waitUntil(() -> session().getInFlight() == 0);

    ResultStream failing = repeat.stream(ENDLESS);
    assertThrows(ArithmeticException.class, () -> failing.forEach(part -> Math.floorDiv(1, 0)));
    waitUntil(() -> session().getInFlight() == 0);
    assertFails(REASON_CANCELLED, failing::next);
  }

  @Test
  public void streamsThatAreDroppedUnclosedStopInTheEnd() throws Exception {
    client.model("repeat").stream(ENDLESS).next();
    waitUntil(
        () -> {
          System.gc();
          return session().getInFlight() == 0;
        });
  }

  @Test
  public void startsBeyondTheLimitDoNotStarveTheHolderOfTheirSlot() throws Exception {
    Model oneSlot = client.model("running_sum");
    Sequence holder = oneSlot.sequence();
    holder.step(ONE);
    List<Sequence> late =
        IntStream.range(0, TOO_MANY_CALLS).mapToObj(i -> oneSlot.sequence()).toList();
    var starts = late.stream().map(each -> each.stepAsync(ONE, PLAIN)).toList();
    waitUntil(() -> session().getInFlight() > 300);
    assertEquals(2, holder.step(ONE).get("OUTPUT0").toInts()[0]);

    // The last go first, so that none of them takes a place that was freed.
    for (int index = TOO_MANY_CALLS - 1; index >= 0; index--) {
      starts.get(index).cancel(true);
      late.get(index).close();
    }
    Lease lease = client.model("slow").lease();
    abandon(lease).open();
    lease.settle();
    holder.close();
    waitUntil(() -> session().getSequences() == 0);
  }

  private static void signal(String name, int pid) throws Exception {
    assertEquals(0, new ProcessBuilder("sh", "-c", "kill -" + name + " " + pid).start().waitFor());
  }

  private static Thread daemon(Runnable work) {
    Thread thread = new Thread(work);
    thread.setDaemon(true);
    return thread;
  }
}
