package tensorlease;

import java.time.Duration;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import tensorlease.v1.LayoutPart;
import tensorlease.v1.MemoryKind;
import tensorlease.v1.Reason;

/** The leases that plain requests take by themselves, and can mostly do without. */
final class ScratchLeases {
  /** The daemon refuses a lease within this if it can never fit, and otherwise waits for room. */
  private static final Duration PROMPT_ANSWER = Duration.ofMillis(100);

  /** For this long after a wait in vain, requests that can do without a new lease ask for none. */
  private static final Duration REFUSAL_PAUSE = Duration.ofSeconds(2);

  private final Session session;
  private final Set<Region> inUse = ConcurrentHashMap.newKeySet();

  /** One request at a time asks in turn, so that a lease that is being granted is not missed. */
  private final Turns turns = new Turns(1);

  private volatile Deadline pause = Deadline.after(Duration.ZERO);

  ScratchLeases(Session session) {
    this.session = session;
  }

  /** Returns null if there is no room, while there is still time to do without. */
  Region takeIfFree(long byteSize, Deadline deadline) {
    if (!pause.hasPassed()) {
      return Region.takeIdle(session, byteSize).map(this::claim).orElse(null);
    }
    Deadline prompt = Deadline.after(PROMPT_ANSWER);
    try {
      return take(byteSize, deadline.halfway(PROMPT_ANSWER));
    } catch (TensorLeaseException e) {
      pauseIfWaited(e, prompt);
      if (e.isForWantOfRoom() || (e.reason() == Reason.REASON_TIMEOUT && !deadline.hasPassed())) {
        return null;
      }
      throw e;
    }
  }

  /** Asks again for as long as earlier requests have leases to give back. */
  Region takeInTurn(long byteSize, Deadline deadline) {
    return turns.run(
        turn -> {
          deadline.get("room for a lease", turn.come);
          return takeWhileBusy(byteSize, deadline);
        });
  }

  /** No request will wait for this region any more. */
  void forget(Region region) {
    inUse.remove(region);
  }

  private Region takeWhileBusy(long byteSize, Deadline deadline) {
    while (true) {
      boolean wasBusy = !inUse.isEmpty();
      Deadline prompt = Deadline.after(PROMPT_ANSWER);
      try {
        return take(byteSize, deadline);
      } catch (TensorLeaseException e) {
        boolean mayFit = pauseIfWaited(e, prompt);
        if (!(e.isForWantOfRoom() && mayFit && (wasBusy || !inUse.isEmpty()))) {
          throw e;
        }
      }
    }
  }

  private Region take(long byteSize, Deadline deadline) {
    LayoutPart.Builder part = LayoutPart.newBuilder().setByteSize(byteSize);
    part.getPlacementBuilder().setMemory(MemoryKind.MEMORY_KIND_HOST);
    return claim(Region.obtain(session, part.build(), 0, deadline));
  }

  private Region claim(Region region) {
    inUse.add(region);
    region.whenFree(
        reusable -> {
          reusable.ifPresent(Region::letGo);
          forget(region);
        });
    return region;
  }

  private boolean pauseIfWaited(TensorLeaseException error, Deadline prompt) {
    boolean hasWaited =
        error.reason() == Reason.REASON_TIMEOUT || (error.isForWantOfRoom() && prompt.hasPassed());
    if (hasWaited) {
      pause = Deadline.after(REFUSAL_PAUSE);
    }
    return hasWaited;
  }
}
