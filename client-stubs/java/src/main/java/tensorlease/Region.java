package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getLeaseMethod;
import static tensorlease.v1.TensorLeaseServiceGrpc.getReadMethod;
import static tensorlease.v1.TensorLeaseServiceGrpc.getWriteMethod;

import com.google.protobuf.UnsafeByteOperations;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;
import tensorlease.v1.LayoutPart;
import tensorlease.v1.LeaseInfo;
import tensorlease.v1.LeaseRequest;
import tensorlease.v1.MemoryKind;
import tensorlease.v1.ReadRequest;
import tensorlease.v1.Reason;
import tensorlease.v1.Slice;
import tensorlease.v1.WriteRequest;

/**
 * One use of a lease. It is held by its owner, by copies in progress and by unsettled requests. The
 * memory is reused or unmapped only after the last hold ends, and no new hold is then possible.
 */
final class Region {
  /** The most that one Write or Read carries. */
  private static final int CHUNK_BYTES = 4 << 20;

  private static final byte[] ZEROS = new byte[16 << 10];

  final Session session;

  /** Whether an earlier use may have left bytes in the memory. */
  final boolean isUsed;

  private final Mapping mapping;
  private final AtomicInteger holders = new AtomicInteger(1);
  private volatile boolean isOutdated;
  private volatile Consumer<Optional<Region>> nextOwner;

  private Region(Session session, Mapping mapping, boolean isUsed) {
    this.isUsed = isUsed;
    this.session = session;
    this.mapping = mapping;
  }

  /** An idle lease of host memory that fits. */
  static Optional<Region> takeIdle(Session session, long byteSize) {
    return session.cache.take(byteSize).map(mapping -> new Region(session, mapping, true));
  }

  /** An idle lease that fits, or else a new one. */
  static Region obtain(Session session, LayoutPart part, long waitMicros, Deadline deadline) {
    boolean isHost = part.getPlacement().getMemory() == MemoryKind.MEMORY_KIND_HOST;
    Optional<Region> idle = isHost ? takeIdle(session, part.getByteSize()) : Optional.empty();
    if (idle.isPresent()) {
      return idle.get();
    }
    var request =
        LeaseRequest.newBuilder()
            .setSession(session.token)
            .setByteSize(part.getByteSize())
            .setPlacement(part.getPlacement())
            .setWaitUs(waitMicros)
            .setRegisterMeanwhile(true)
            .build();
    // Use another thread, so that the lease is released if the caller has stopped waiting.
    CompletableFuture<Region> asking =
        CompletableFuture.supplyAsync(
            () -> isHost ? askRoundly(session, request, deadline) : ask(session, request, deadline),
            Threads.BACKGROUND);
    try {
      return deadline.withGrace().get("a lease", asking);
    } catch (TensorLeaseException e) {
      asking.thenAccept(Region::letGo);
      throw e;
    }
  }

  static TensorLeaseException closed() {
    return new TensorLeaseException(Reason.REASON_LEASE_UNKNOWN, "this lease is closed");
  }

  LeaseInfo info() {
    return mapping.info;
  }

  Slice slice(long offset, long byteSize) {
    var slice = Slice.newBuilder().setLeaseId(info().getId());
    return slice.setOffset(offset).setByteSize(byteSize).build();
  }

  boolean isOnGpu() {
    return mapping.isOnGpu();
  }

  boolean isSound() {
    return mapping.loss == null && !session.hasEnded();
  }

  /** Throws if the memory can be used no more. */
  void check() {
    session.check();
    if (mapping.loss != null) {
      throw mapping.loss.again();
    }
  }

  /** Detects a lost lease from a call's error. A new daemon reports it only as unknown. */
  TensorLeaseException explain(TensorLeaseException error) {
    if (error.reason() == Reason.REASON_MODEL_CHANGED) {
      isOutdated = true;
    }
    if (error.reason() != Reason.REASON_LEASE_LOST
        && error.reason() != Reason.REASON_LEASE_UNKNOWN) {
      return error;
    }
    if (mapping.loss == null) {
      mapping.loss = error.beforeSending();
    }
    if (error.reason() == Reason.REASON_LEASE_LOST) {
      return error;
    }
    return error.isNotRun() ? mapping.loss.again() : mapping.loss.afterSending();
  }

  Region hold() {
    if (holders.getAndUpdate(count -> count == 0 ? 0 : count + 1) == 0) {
      throw closed();
    }
    return this;
  }

  void letGo() {
    if (holders.decrementAndGet() > 0) {
      return;
    }
    boolean isFit = !isOutdated && !mapping.isExposed;
    Consumer<Optional<Region>> next = nextOwner;
    if (next != null && isFit) {
      next.accept(Optional.of(new Region(session, mapping, true)));
      return;
    }
    if (isFit && !isOnGpu()) {
      session.cache.keep(mapping);
    } else {
      session.cache.discard(mapping);
    }
    if (next != null) {
      next.accept(Optional.empty());
    }
  }

  /** When the last holder has let go, {@code nextOwner} gets the memory, if it can serve again. */
  void whenFree(Consumer<Optional<Region>> nextOwner) {
    this.nextOwner = nextOwner;
  }

  /** Lends host memory to code of this library, which must not keep the buffer. */
  <T> T borrow(Slice slice, Function<ByteBuffer, T> use) {
    hold();
    try {
      ByteBuffer buffer = mapping.buffer.slice((int) slice.getOffset(), (int) slice.getByteSize());
      return use.apply(buffer.order(ByteOrder.LITTLE_ENDIAN));
    } finally {
      letGo();
    }
  }

  void write(Slice slice, Content content) {
    borrow(
        slice,
        buffer -> {
          content.copyTo(buffer);
          return null;
        });
  }

  /** A buffer for the application, which may keep it. So this memory is never used for another. */
  ByteBuffer expose(Slice slice) {
    return borrow(
        slice,
        buffer -> {
          mapping.isExposed = true;
          return buffer;
        });
  }

  /** Fills all the memory with zeros, on a GPU through the daemon. */
  Region zero() {
    long size = info().getByteSize();
    if (!isOnGpu()) {
      return borrow(
          slice(0, size),
          all -> {
            while (all.hasRemaining()) {
              all.put(ZEROS, 0, Math.min(ZEROS.length, all.remaining()));
            }
            return this;
          });
    }
    ByteBuffer zeros = ByteBuffer.allocate((int) Math.min(CHUNK_BYTES, size));
    for (long done = 0; done < size; done += CHUNK_BYTES) {
      upload(done, zeros.slice(0, (int) Math.min(CHUNK_BYTES, size - done)));
    }
    return this;
  }

  /** Copies bytes in through the daemon, and returns them. */
  ByteBuffer upload(long offset, ByteBuffer bytes) {
    for (int done = 0; done < bytes.limit(); done += Math.min(CHUNK_BYTES, bytes.limit() - done)) {
      ByteBuffer chunk = bytes.slice(done, Math.min(CHUNK_BYTES, bytes.limit() - done));
      var request =
          WriteRequest.newBuilder()
              .setSession(session.token)
              .setLeaseId(info().getId())
              .setOffset(offset + done)
              .setData(UnsafeByteOperations.unsafeWrap(chunk))
              .build();
      session.call(getWriteMethod(), () -> request, Deadline.NEVER);
    }
    return bytes;
  }

  /** Copies bytes to the heap, from a GPU through the daemon. */
  ByteBuffer copy(Slice slice, Deadline deadline) {
    ByteBuffer bytes = ByteBuffer.allocate(Math.toIntExact(slice.getByteSize()));
    if (!isOnGpu()) {
      return borrow(slice, bytes::put).flip();
    }
    while (bytes.hasRemaining()) {
      Slice chunk =
          slice(slice.getOffset() + bytes.position(), Math.min(CHUNK_BYTES, bytes.remaining()));
      var request = ReadRequest.newBuilder().setSession(session.token).setSlice(chunk).build();
      session.call(getReadMethod(), () -> request, deadline).getData().copyTo(bytes);
    }
    return bytes.flip();
  }

  /** Rounding up must not make a lease wait or fail. */
  private static Region askRoundly(Session session, LeaseRequest exact, Deadline deadline) {
    if (exact.getWaitUs() == 0) {
      try {
        long size = LeaseCache.sizeClass(exact.getByteSize());
        return ask(session, exact.toBuilder().setByteSize(size).build(), deadline);
      } catch (TensorLeaseException e) {
        if (!e.isForWantOfRoom()) {
          throw e;
        }
      }
    }
    return ask(session, exact, deadline);
  }

  private static Region ask(Session session, LeaseRequest request, Deadline deadline) {
    int queueing = request.getWaitUs() > 0 ? 1 : 0;
    session.cache.countQueueing(queueing);
    try {
      Supplier<LeaseRequest> timed =
          () -> request.toBuilder().setTimeoutUs(deadline.micros()).build();
      while (true) {
        long listings = session.cache.listings();
        // Wait for a late response too, so that its lease can be released.
        var granted = session.call(getLeaseMethod(), timed, deadline, Deadline.NEVER);
        Mapping mapping = new Mapping(granted.getLeases(0));
        session.cache.add(mapping);
        // If the session was resumed meanwhile, the list of what to keep may have lacked this one.
        if (session.cache.listings() == listings) {
          return map(session, mapping);
        }
        session.cache.discard(mapping);
      }
    } finally {
      session.cache.countQueueing(-queueing);
    }
  }

  private static Region map(Session session, Mapping mapping) {
    try {
      mapping.map();
      return new Region(session, mapping, false);
    } catch (TensorLeaseException e) {
      session.cache.discard(mapping);
      throw e;
    }
  }
}
