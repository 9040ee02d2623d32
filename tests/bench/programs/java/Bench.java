import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Scanner;
import java.util.StringJoiner;
import tensorlease.Client;
import tensorlease.Layout;
import tensorlease.Lease;
import tensorlease.Model;

/**
 * The Java client's part in the benchmark: for each line "SIZE MICROSECONDS", it makes requests for
 * that long, and prints the nanoseconds that each took.
 */
final class Bench {
  /** A buffer has no memset, so it is filled from a block that stays in the cache. */
  private static final byte[] BLOCK = new byte[16 << 10];

  public static void main(String[] arguments) {
    if (arguments.length < 2 || !arguments[0].equals("lease")) {
      System.err.println("usage: Bench lease SOCKET");
      System.exit(2);
    }
    try (Client client = Client.builder().socket(Path.of(arguments[1])).connect();
        Scanner turns = new Scanner(System.in, UTF_8)) {
      Model model = client.model("probe");
      Lease lease = null;
      while (turns.hasNext()) {
        int size = turns.nextInt();
        if (lease != null && lease.input("DATA").capacity() != size) {
          lease.close();
          lease = null;
        }
        if (lease == null) {
          lease = model.lease(Layout.defaults().shape("DATA", size));
        }
        System.out.println(turn(lease, size, turns.nextLong() * 1000));
      }
    }
  }

  // It goes on from one turn to the next, so that no request has the answer of the one before.
  private static int value = 0;

  private static StringJoiner turn(Lease lease, int size, long nanos) {
    StringJoiner times = new StringJoiner(" ");
    long began = System.nanoTime();
    do {
      value = value % 255 + 1;
      long start = System.nanoTime();
      fill(lease.input("DATA"), (byte) value);
      long sum = lease.infer().get("SUM").buffer().getLong();
      times.add(Long.toString(System.nanoTime() - start));
      if (sum != size + 3L * value) {
        throw new IllegalStateException(
            "wrong sum %d of %d bytes of %d".formatted(sum, size, value));
      }
    } while (System.nanoTime() - began < nanos);
    return times;
  }

  private static void fill(ByteBuffer buffer, byte value) {
    Arrays.fill(BLOCK, 0, Math.min(BLOCK.length, buffer.remaining()), value);
    while (buffer.hasRemaining()) {
      buffer.put(BLOCK, 0, Math.min(BLOCK.length, buffer.remaining()));
    }
  }
}
