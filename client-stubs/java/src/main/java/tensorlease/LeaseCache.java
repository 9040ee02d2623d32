package tensorlease;

import java.time.Duration;
import java.util.ArrayDeque;
import java.util.Collection;
import java.util.Comparator;
import java.util.Deque;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.function.LongConsumer;

/** Tracks a session's leases, and keeps idle ones mapped so that the next needs no call. */
final class LeaseCache {
  private static final long MOST_IDLE_BYTES = 512 << 20;
  private static final Duration MOST_IDLE_TIME = Duration.ofSeconds(10);
  private static final long SMALLEST_CLASS = 64 << 10;

  /** For this long after the daemon ran short of memory, nothing is kept. */
  private static final Duration SHORTAGE = Duration.ofSeconds(1);

  /** An idle lease serves requests down to this fraction of its size. */
  private static final long MOST_SLACK = 4;

  private final LongConsumer release;
  private final Map<Long, Mapping> held = new HashMap<>();
  private final Deque<Mapping> idle = new ArrayDeque<>();
  private Deadline shortage = Deadline.after(Duration.ZERO);
  private int queueing;
  private long listings;
  private Runnable whenGpusAreFree;

  LeaseCache(LongConsumer release) {
    this.release = release;
  }

  /** Rounds up by at most an eighth, so that sizes that vary a little share their leases. */
  static long sizeClass(long byteSize) {
    long size = Math.max(byteSize, SMALLEST_CLASS);
    long step = Long.highestOneBit(size) >> 3;
    long rounded = (size + step - 1) / step * step;
    return rounded > 0 && rounded <= Integer.MAX_VALUE ? rounded : byteSize;
  }

  synchronized void add(Mapping mapping) {
    held.put(mapping.info.getId(), mapping);
  }

  /** Every lease that the client has, for a new daemon to keep. */
  synchronized Set<Long> listForResuming() {
    listings++;
    return new HashSet<>(held.keySet());
  }

  /** How often the leases have been listed. */
  synchronized long listings() {
    return listings;
  }

  /** The smallest idle lease that fits. */
  synchronized Optional<Mapping> take(long byteSize) {
    long most = Math.max(byteSize * MOST_SLACK, SMALLEST_CLASS);
    Optional<Mapping> best =
        idle.stream()
            .filter(each -> byteSize <= sizeOf(each) && sizeOf(each) <= most)
            .min(Comparator.comparingLong(LeaseCache::sizeOf));
    best.ifPresent(idle::remove);
    return best;
  }

  synchronized void keep(Mapping mapping) {
    mapping.idleSince = System.nanoTime();
    idle.addFirst(mapping);
    tidy();
  }

  synchronized void discard(Mapping mapping) {
    held.remove(mapping.info.getId());
    mapping.unmap();
    release.accept(mapping.info.getId());
    checkGpus();
  }

  synchronized void lose(Collection<Long> ids, TensorLeaseException why) {
    ids.stream().filter(held::containsKey).forEach(id -> held.get(id).loss = why);
    tidy();
  }

  /** Counts the calls that wait for memory. Caching a lease meanwhile could starve them. */
  synchronized void countQueueing(int change) {
    queueing += change;
  }

  void noteShortage() {
    keepNothingUntil(Deadline.after(SHORTAGE));
    Mapping.collectLingering();
  }

  void close() {
    keepNothingUntil(Deadline.NEVER);
  }

  synchronized void whenGpusAreFree(Runnable action) {
    whenGpusAreFree = action;
    checkGpus();
  }

  /** Gives back the idle leases that are too old, too many or lost. */
  synchronized void tidy() {
    long room = shortage.hasPassed() && queueing == 0 ? MOST_IDLE_BYTES : 0;
    for (Mapping mapping : List.copyOf(idle)) {
      boolean isFresh = System.nanoTime() - mapping.idleSince < MOST_IDLE_TIME.toNanos();
      if (isFresh && mapping.loss == null && sizeOf(mapping) <= room) {
        room -= sizeOf(mapping);
      } else {
        idle.remove(mapping);
        discard(mapping);
      }
    }
  }

  private synchronized void keepNothingUntil(Deadline end) {
    shortage = shortage == Deadline.NEVER ? shortage : end;
    tidy();
  }

  private void checkGpus() {
    if (whenGpusAreFree != null && held.values().stream().noneMatch(Mapping::isOnGpu)) {
      whenGpusAreFree.run();
    }
  }

  private static long sizeOf(Mapping mapping) {
    return mapping.info.getByteSize();
  }
}
