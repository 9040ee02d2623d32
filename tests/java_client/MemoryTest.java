import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static tensorlease.v1.DataType.DATA_TYPE_INT32;
import static tensorlease.v1.Reason.REASON_TIMEOUT;

import java.nio.ByteBuffer;
import java.nio.IntBuffer;
import java.util.Arrays;
import java.util.Map;
import java.util.stream.IntStream;
import org.junit.Test;
import tensorlease.Layout;
import tensorlease.Lease;
import tensorlease.Model;
import tensorlease.Tensor;
import tensorlease.v1.MemoryKind;

/** What a lease holds: with sources that overlap, and after a timeout. */
public final class MemoryTest extends WithClient {
  private static final Layout ON_GPU = Layout.defaults().memory(MemoryKind.MEMORY_KIND_CUDA);

  private final Model slow = client.model("slow");

  @Test
  public void sourcesMayOverlapWhereTheyGo() {
    int count = 100_000;
    Lease lease = lease(count);
    lease.write("INPUT0", Tensor.of(IntStream.range(0, count).toArray()));
    ByteBuffer allButFirst = lease.input("INPUT0").position(Integer.BYTES);
    lease.write("INPUT0", Tensor.of(DATA_TYPE_INT32, allButFirst));
    assertArrayEquals(IntStream.range(1, count).toArray(), infer(lease));
  }

  @Test
  public void outputsCanBeFedBack() {
    Model simple = client.model("simple");
    for (Lease lease : new Lease[] {simple.lease(), simple.lease(ON_GPU)}) {
      lease.write("INPUT0", row(10));
      lease.write("INPUT1", row(3));
      var first = lease.infer();
      lease.write("INPUT0", first.get("OUTPUT1"));
      lease.write("INPUT1", first.get("OUTPUT0"));
      var second = lease.infer();
      assertEquals(7 - 13, second.get("OUTPUT1").toInts()[15]);
      var swapped = Map.of("INPUT0", second.get("OUTPUT1"), "INPUT1", second.get("OUTPUT0"));
      assertEquals(-6 - 20, simple.infer(swapped).get("OUTPUT1").toInts()[15]);
      lease.close();
    }
  }

  @Test
  public void writesAfterAnAbandonedRequestWaitForTheNext() throws Exception {
    for (Layout layout : new Layout[] {Layout.defaults(), ON_GPU}) {
      try (Lease lease = slow.lease(layout)) {
        int[] frame = new int[4];
        try (Gate gate = abandon(lease)) {
          for (int value = 1; value <= 3; value++) {
            Arrays.fill(frame, value);
            lease.write("INPUT0", Tensor.of(frame));
            assertFails(REASON_TIMEOUT, () -> lease.infer(HASTY));
          }
          Arrays.fill(frame, 99);
          gate.open();
          assertArrayEquals(new int[] {3, 3, 3, 3}, infer(lease));
        }
      }
    }
  }

  @Test
  public void buffersFromBeforeAndDuringAnOutageAllReachTheModel() throws Exception {
    Lease lease = slow.lease();
    IntBuffer before = lease.input("INPUT0").asIntBuffer().put(0, new int[] {1, 1, 1, 1});
    IntBuffer during;
    try (Gate gate = abandon(lease)) {
      during = lease.input("INPUT0").asIntBuffer().put(0, 2);
      assertEquals("the abandoned request's input", 1, before.get(0));
      gate.open();
    }
    assertArrayEquals(new int[] {2, 1, 1, 1}, infer(lease));
    during.put(1, 3);
    assertArrayEquals(new int[] {2, 3, 1, 1}, infer(lease));
    before.put(2, 4);
    assertArrayEquals(new int[] {2, 3, 4, 1}, infer(lease));
    lease.write("INPUT0", four(5));
    during.put(3, 6);
    assertArrayEquals(new int[] {5, 5, 5, 6}, infer(lease));
  }

  private static int[] infer(Lease lease) {
    return lease.infer().get("OUTPUT0").toInts();
  }

  private static Tensor four(int value) {
    return Tensor.of(new int[] {value, value, value, value});
  }

  private static Tensor row(int value) {
    return Tensor.of(IntStream.generate(() -> value).limit(16).toArray(), 1, 16);
  }
}
