package tensorlease;

import static java.nio.file.StandardOpenOption.READ;
import static java.nio.file.StandardOpenOption.WRITE;

import java.io.IOException;
import java.lang.reflect.Field;
import java.nio.ByteBuffer;
import java.nio.MappedByteBuffer;
import java.nio.channels.ClosedByInterruptException;
import java.nio.channels.FileChannel;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.util.concurrent.atomic.AtomicLong;
import tensorlease.v1.LeaseInfo;
import tensorlease.v1.MemoryKind;
import tensorlease.v1.Reason;

/**
 * A lease, and its file's mapping.
 *
 * <p>Touching a buffer that was unmapped crashes the JVM. So a mapping is unmapped here only if no
 * buffer of it ever left the library. Otherwise that is left to the garbage collector.
 */
final class Mapping {
  /** Mappings that await collection use /dev/shm, which the garbage collector cannot see. */
  private static final long MOST_LINGERING_BYTES = 128 << 20;

  private static final AtomicLong bytesLeftSinceCollection = new AtomicLong();

  final LeaseInfo info;

  /** Null for GPU memory, and once unmapped: a closed lease that is kept must keep no pages. */
  volatile MappedByteBuffer buffer;

  volatile boolean isExposed;
  volatile TensorLeaseException loss;
  long idleSince;

  Mapping(LeaseInfo info) {
    this.info = info;
  }

  void map() {
    buffer = isOnGpu() ? null : mapFile(info);
  }

  boolean isOnGpu() {
    return info.getMemory() == MemoryKind.MEMORY_KIND_CUDA;
  }

  /** Has the garbage collector unmap what was left to it, as the JDK does for direct buffers. */
  static void collectLingering() {
    if (bytesLeftSinceCollection.getAndSet(0) > 0) {
      System.gc();
    }
  }

  void unmap() {
    MappedByteBuffer mapped = buffer;
    buffer = null;
    if (mapped == null || (!isExposed && unmapNow(mapped))) {
      return;
    }
    long size = info.getByteSize();
    long before = bytesLeftSinceCollection.getAndAdd(size);
    if (before > MOST_LINGERING_BYTES) {
      Threads.BACKGROUND.execute(Mapping::collectLingering);
    }
  }

  /** Java 17 has no public way to unmap. */
  private static boolean unmapNow(MappedByteBuffer buffer) {
    try {
      Class<?> unsafe = Class.forName("sun.misc.Unsafe");
      Field instance = unsafe.getDeclaredField("theUnsafe");
      instance.setAccessible(true);
      unsafe.getMethod("invokeCleaner", ByteBuffer.class).invoke(instance.get(null), buffer);
      return true;
    } catch (ReflectiveOperationException | RuntimeException e) {
      return false;
    }
  }

  private static MappedByteBuffer mapFile(LeaseInfo info) {
    if (info.getByteSize() > Integer.MAX_VALUE) {
      throw new TensorLeaseException(
          Reason.REASON_LIMIT_EXCEEDED,
          "cannot map a lease of %d bytes: Java maps under 2 GiB".formatted(info.getByteSize()));
    }
    String cause;
    try (FileChannel file = FileChannel.open(Path.of(info.getPath()), READ, WRITE)) {
      return file.map(FileChannel.MapMode.READ_WRITE, 0, info.getByteSize());
    } catch (ClosedByInterruptException e) {
      throw new TensorLeaseException(Reason.REASON_CANCELLED, "interrupted while mapping a lease");
    } catch (NoSuchFileException e) {
      cause =
          "this process does not see the daemon's /dev/shm. Share it: --ipc=container:NAME or"
              + " --ipc=host in Docker, one memory-backed emptyDir at /dev/shm in a pod";
    } catch (IOException e) {
      cause = e.toString();
    }
    throw new TensorLeaseException(
        Reason.REASON_MEMORY_UNAVAILABLE, "cannot map " + info.getPath() + ": " + cause);
  }
}
