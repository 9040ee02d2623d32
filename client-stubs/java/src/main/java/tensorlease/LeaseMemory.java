package tensorlease;

import java.nio.ByteBuffer;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;
import tensorlease.v1.Slice;

/**
 * Reads and writes a lease's region without disturbing abandoned requests and copies. Only the
 * caller that has the lease's turn may use it.
 */
final class LeaseMemory {
  private final Region region;
  private final LeaseTensors tensors;
  private final Map<String, PrivateCopy> privateCopies = new HashMap<>();

  /** Done when neither Triton nor the daemon can touch the region. */
  private CompletableFuture<?> settled = CompletableFuture.completedFuture(null);

  LeaseMemory(Region region, LeaseTensors tensors) {
    this.region = region;
    this.tensors = tensors;
  }

  void keepOffUntil(CompletableFuture<?> done) {
    settled = settled.isDone() ? done : CompletableFuture.allOf(settled, done);
  }

  void zero(Deadline deadline) {
    if (region.isOnGpu()) {
      copyThroughDaemon(deadline, region::zero);
    } else {
      region.zero();
    }
  }

  ByteBuffer expose(String name) {
    Slice slice = tensors.present(name);
    if (isInPlace(name)) {
      return region.expose(slice);
    }
    return region.borrow(
        roomOf(name), room -> privateCopy(name).expose(room, (int) slice.getByteSize()));
  }

  void write(String name, Slice slice, Tensor tensor) {
    if (!isInPlace(name)) {
      privateCopy(name).write(tensor.content);
    } else if (region.isOnGpu()) {
      upload(slice, ByteBuffer.wrap(tensor.toBytes()), Deadline.NEVER);
    } else {
      region.write(slice, tensor.content);
    }
  }

  ByteBuffer download(Slice slice, Deadline deadline) {
    return copyThroughDaemon(deadline, () -> region.copy(slice, Deadline.NEVER));
  }

  /** Waits until nothing else can touch the region, and copies in what was written meanwhile. */
  void settle(Deadline deadline) {
    region.session.await("an earlier request to finish with the lease", settled, deadline);
    region.check();
    if (!privateCopies.isEmpty()) {
      List.copyOf(privateCopies.keySet()).forEach(name -> copyIn(name, deadline));
    }
  }

  private void copyIn(String name, Deadline deadline) {
    PrivateCopy input = privateCopies.get(name);
    if (!input.isExposed()) {
      privateCopies.remove(name);
    }
    if (region.isOnGpu()) {
      upload(roomOf(name), input.written(), deadline);
      return;
    }
    int size = input.isExposed() ? (int) tensors.present(name).getByteSize() : 0;
    region.borrow(
        roomOf(name),
        room -> {
          input.copyTo(room, size);
          return null;
        });
  }

  private boolean isInPlace(String name) {
    return settled.isDone() && !privateCopies.containsKey(name);
  }

  private PrivateCopy privateCopy(String name) {
    return privateCopies.computeIfAbsent(name, it -> new PrivateCopy(roomOf(it).getByteSize()));
  }

  private Slice roomOf(String name) {
    return tensors.inputRoom(name).orElseThrow();
  }

  private void upload(Slice slice, ByteBuffer bytes, Deadline deadline) {
    try {
      copyThroughDaemon(deadline, () -> region.upload(slice.getOffset(), bytes));
    } catch (TensorLeaseException e) {
      throw region.explain(e);
    }
  }

  /** The daemon goes on with an abandoned copy, so that must end before the next use begins. */
  private <T> T copyThroughDaemon(Deadline deadline, Supplier<T> copy) {
    region.hold();
    CompletableFuture<T> copying =
        CompletableFuture.supplyAsync(copy, Threads.BACKGROUND)
            .whenComplete((result, failure) -> region.letGo());
    keepOffUntil(copying);
    return deadline.withGrace().get("a copy to or from the GPU", copying);
  }
}
