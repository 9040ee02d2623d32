package tensorlease;

import java.nio.ByteBuffer;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;
import tensorlease.v1.Slice;

/**
 * Reads and writes a lease's region, around the requests and copies that were abandoned there. Only
 * whoever has the lease's turn may use it.
 */
final class LeaseMemory {
  private final Region region;
  private final RequestBuilder builder;
  private final Map<String, PrivateInput> privateInputs = new HashMap<>();

  /** Done when neither Triton nor the daemon can touch the region. */
  private CompletableFuture<?> settled = CompletableFuture.completedFuture(null);

  LeaseMemory(Region region, RequestBuilder builder) {
    this.region = region;
    this.builder = builder;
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
    Slice slice = builder.present(name);
    if (isInPlace(name)) {
      return region.expose(slice);
    }
    return region.borrow(
        roomOf(name), room -> privateInput(name).expose(room, (int) slice.getByteSize()));
  }

  void write(String name, Slice slice, Tensor tensor) {
    if (!isInPlace(name)) {
      privateInput(name).write(tensor.content);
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
    if (!privateInputs.isEmpty()) {
      List.copyOf(privateInputs.keySet()).forEach(name -> copyIn(name, deadline));
    }
  }

  private void copyIn(String name, Deadline deadline) {
    PrivateInput input = privateInputs.get(name);
    if (!input.isExposed()) {
      privateInputs.remove(name);
    }
    if (region.isOnGpu()) {
      upload(roomOf(name), input.written(), deadline);
      return;
    }
    int size = input.isExposed() ? (int) builder.present(name).getByteSize() : 0;
    region.borrow(
        roomOf(name),
        room -> {
          input.copyTo(room, size);
          return null;
        });
  }

  private boolean isInPlace(String name) {
    return settled.isDone() && !privateInputs.containsKey(name);
  }

  private PrivateInput privateInput(String name) {
    return privateInputs.computeIfAbsent(name, it -> new PrivateInput(roomOf(it).getByteSize()));
  }

  private Slice roomOf(String name) {
    return builder.inputRoom(name).orElseThrow();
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
