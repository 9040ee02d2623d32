import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNotEquals;
import static org.junit.Assert.assertTrue;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Executors;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import org.junit.Test;
import org.junit.function.ThrowingRunnable;
import tensorlease.Client;
import tensorlease.Layout;
import tensorlease.Lease;
import tensorlease.Model;
import tensorlease.Options;
import tensorlease.Pool;
import tensorlease.Result;
import tensorlease.ResultStream;
import tensorlease.Sequence;
import tensorlease.Tensor;
import tensorlease.v1.DataType;
import tensorlease.v1.MemoryKind;
import tensorlease.v1.Reason;

/** What only Java can get wrong. It needs a daemon, and a closed gate that holds a request. */
public final class LibraryTest extends WithClient {
  private static final int MANY = 1 << 20;

  @Test
  public void keptBuffersNeverShowLaterRequests() {
    Pool pool = echo.pool(1, layout(4));
    for (Supplier<Lease> next : List.<Supplier<Lease>>of(pool::acquire, () -> lease(4))) {
      ByteBuffer input;
      try (Lease lease = next.get()) {
        input = lease.input("INPUT0").putInt(0, 1);
      }
      ByteBuffer output;
      try (Lease lease = next.get()) {
        output = run(lease, 2).buffer();
      }
      try (Lease lease = next.get()) {
        assertEquals(3, run(lease, 3).toInts()[0]);
      }
      assertEquals(1, input.getInt(0));
      assertEquals(2, output.getInt(0));
    }
  }

  @Test
  public void memoryThatGaveOutNoBufferIsReused() {
    Lease first = lease(4);
    run(first, 1).toInts();
    first.close();
    assertEquals(first.info().getId(), lease(4).info().getId());
  }

  @Test
  public void outputsRefuseOnceTheyAreOverwrittenOrClosed() {
    Lease lease = lease(4);
    Tensor first = run(lease, 1);
    Tensor second = run(lease, 2);
    assertRefused("overwritten", first::toInts);
    assertEquals(2, second.toInts()[0]);
    lease.close();
    assertRefused("closed", second::toInts);
    assertRefused("closed", second::buffer);
  }

  @Test
  public void closingDuringCopiesDoesNotCrash() throws InterruptedException {
    Tensor tensor = Tensor.of(new int[MANY]);
    for (int round = 0; round < 10; round++) {
      // Without a client, a closed lease is unmapped at once.
      Client own = Client.connect();
      Lease lease = own.model(echo.name()).lease(layout(MANY));
      lease.write("INPUT0", tensor);
      Tensor output = lease.infer().get("OUTPUT0");
      own.close();
      CountDownLatch reading = new CountDownLatch(1);
      ThrowingRunnable read =
          () -> {
            while (output.toInts().length > 0) {
              reading.countDown();
            }
          };
      var refusal = CompletableFuture.runAsync(() -> assertRefused("closed", read));
      reading.await();
      lease.close();
      refusal.join();
    }
  }

  @Test
  public void closedLeasesAreUnmappedOnceNoBufferIsLeft() throws Exception {
    Lease unseen = lease(4);
    Lease seen = lease(4);
    final ByteBuffer[] kept = {seen.input("INPUT0")};
    assertTrue(isMapped(unseen.info().getPath()));
    client.close();
    unseen.close();
    seen.close();
    assertFalse(isMapped(unseen.info().getPath()));

    String path = seen.info().getPath();
    assertTrue(isMapped(path));
    kept[0].putInt(7);
    kept[0] = null;
    waitUntil(
        () -> {
          System.gc();
          return !isMapped(path);
        });
  }

  @Test
  public void interruptingCancelsAndTheMemoryStaysWithTriton() throws Exception {
    Gate gate = new Gate();
    Model slow = client.model("slow");
    Lease lease = slow.lease();
    CompletableFuture<Reason> reason = new CompletableFuture<>();
    Options held = gate.options();
    Thread caller =
        new Thread(() -> reason.complete(assertRefused("", () -> lease.infer(held)).reason()));
    caller.start();
    gate.waitForArrival();
    caller.interrupt();

    assertEquals(Reason.REASON_CANCELLED, reason.join());
    lease.close();
    assertNotEquals(lease.info().getId(), slow.lease().info().getId());
    gate.open();
  }

  @Test
  public void asynchronousStepsRunInTheOrderOfTheirCalls() {
    try (Sequence sequence = client.model("running_sums").sequence()) {
      List<CompletableFuture<Result>> steps =
          IntStream.rangeClosed(1, 20)
              .mapToObj(value -> Map.of("INPUT0", Tensor.of(new int[] {value})))
              .map(inputs -> sequence.stepAsync(inputs, Options.defaults()))
              .toList();
      for (int count = 1; count <= steps.size(); count++) {
        int[] sum = {count * (count + 1) / 2};
        assertArrayEquals(sum, steps.get(count - 1).join().get("OUTPUT0").toInts());
      }
    }
  }

  @Test
  public void wrongTensorsAreRefusedByName() {
    assertRefused("'INPUT0' of model 'identity_int32' is missing", () -> echo.infer(Map.of()));
    assertRefused("got FP32", () -> echo.infer(Map.of("INPUT0", Tensor.of(new float[1]))));
    assertRefused("needs 36 bytes", () -> echo.infer(Map.of("INPUT0", Tensor.of(new int[1], 9))));
    assertRefused(
        "needs 36 bytes", () -> echo.infer(Map.of("INPUT0", Tensor.of(new int[MANY], 9))));

    Lease lease = lease(8);
    assertRefused("not FP32", () -> lease.write("INPUT0", Tensor.of(new float[1])));
    assertRefused("larger layout", () -> lease.reshape("INPUT0", Long.MAX_VALUE, 2));
    Lease batch = client.model("image_sum").lease(Layout.defaults().shape("IMAGES", 32, 4, 4, 3));
    assertRefused("[33, 4, 4, 3]", () -> batch.reshape("IMAGES", 33, 4, 4, 3));
    assertRefused("with split()", () -> batch.reshape("IMAGES", 33, 4, 4, 3));
    assertRefused("negative", () -> lease.reshape("INPUT0", -1));
    lease.reshape("INPUT0", 3);
    assertEquals(12, lease.input("INPUT0").remaining());
  }

  @Test
  public void refusedStreamsDoNotStartTheirSequence() {
    Model model = client.model("repeat_in_sequence");
    Map<String, Tensor> twice = Map.of("COUNT", Tensor.of(new int[] {2}));
    Options plain = Options.defaults();
    try (Sequence holder = model.sequence(7)) {
      assertEquals(2, count(holder.stream(twice, plain)));
      try (Sequence rival = model.sequence(7)) {
        assertRefused("open already", () -> rival.stream(twice, plain));
        assertRefused("open already", () -> rival.stream(twice, plain));
      }
      assertEquals(2, count(holder.stream(twice, plain.lastStep())));
      assertRefused("has ended", () -> holder.stream(twice, plain));
    }
  }

  @Test
  public void leasesOutliveLongLinesOfAbandonedRequests() throws Exception {
    Gate gate = new Gate();
    Lease lease = client.model("slow").lease();
    final var stalled = lease.inferAsync(gate.options());
    Options hasty = Options.defaults().timeout(Duration.ZERO);
    for (int count = 0; count < 20_000; count++) {
      assertRefused("an earlier request", () -> lease.infer(hasty));
    }
    gate.open();
    stalled.join();
    assertEquals(5, run(lease, 5).toInts()[0]);
  }

  @Test
  public void waitersOfPoolsLeaveTheExecutorFree() {
    var oneThread = Executors.newSingleThreadExecutor();
    try (Client own = Client.builder().executor(oneThread).connect();
        Pool pool = own.model(echo.name()).pool(1, layout(4))) {
      Lease held = pool.acquire();
      CompletableFuture<Lease> waiter = pool.acquireAsync();
      held.inferAsync().join();
      held.close();
      assertEquals(held.info().getId(), waiter.join().info().getId());
    } finally {
      oneThread.shutdown();
    }
  }

  @Test
  public void outputsCanStayOnTheGpu() {
    Layout layout = layout(3).memory(MemoryKind.MEMORY_KIND_CUDA);
    try (Lease lease = client.model("bytes_on_gpu").lease(layout)) {
      assertRefused("on a GPU", () -> lease.input("INPUT0"));
      lease.write("INPUT0", Tensor.of(DataType.DATA_TYPE_UINT8, ByteBuffer.allocate(2)));
      Tensor output = lease.infer(Options.defaults().leaveOnGpu()).get("OUTPUT0");
      assertArrayEquals(new long[] {2}, output.shape());
      assertEquals(0, output.toBytes().length);
      assertEquals(256, lease.outputSlice("OUTPUT0").orElseThrow().getOffset());
    }
  }

  private static int count(ResultStream stream) {
    int count = 0;
    for (; stream.hasNext(); stream.next()) {
      count++;
    }
    return count;
  }

  private static Tensor run(Lease lease, int value) {
    int[] values = new int[4];
    Arrays.fill(values, value);
    lease.write("INPUT0", Tensor.of(values));
    return lease.infer().get("OUTPUT0");
  }

  private static boolean isMapped(String path) throws IOException {
    return List.of(Files.readString(Path.of("/proc/self/maps")).split("\\s")).contains(path);
  }
}
