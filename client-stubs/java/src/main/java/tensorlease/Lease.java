package tensorlease;

import java.lang.ref.Cleaner;
import java.nio.ByteBuffer;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import tensorlease.Turns.Turn;
import tensorlease.v1.InferResponse;
import tensorlease.v1.LeaseInfo;
import tensorlease.v1.Reason;
import tensorlease.v1.Slice;

/**
 * Shared memory that is laid out for a model, to fill and run in place.
 *
 * <p>It starts as zeros. Its calls run one at a time, in order. After {@link #close} they throw.
 *
 * <p>After a timeout or a cancellation, Triton may still use the memory. Inputs are then written to
 * a private copy, without waiting. The next request waits for Triton, within its own timeout, and
 * copies them in.
 */
public final class Lease implements AutoCloseable {
  final Model model;
  final Region region;
  final LeaseTensors tensors;

  private final Turns turns = new Turns(1);
  private final LeaseMemory memory;
  private final Cleaner.Cleanable ownership;
  private volatile boolean isClosed;

  /** Identifies the latest request, whose outputs are in the memory. */
  private volatile Object latest;

  /** Takes over the caller's hold on the region. */
  Lease(Model model, LeasePlan plan, Region region) {
    this.model = model;
    this.region = region;
    this.tensors = new LeaseTensors(plan, region.info().getId());
    this.memory = new LeaseMemory(region, tensors);
    this.ownership = Threads.CLEANER.register(this, region::letGo);
  }

  /**
   * What was granted: its id, size and kind of memory, and a GPU lease's device and CUDA IPC
   * handle. Open that once, finish your own work on the memory before a request, and close it
   * before the lease.
   */
  public LeaseInfo info() {
    return region.info();
  }

  /** The room of an input within the lease, unless it travels inline. */
  public Optional<Slice> inputSlice(String name) {
    return tensors.inputRoom(name);
  }

  /** The room of an output within the lease, unless its size is unknown. */
  public Optional<Slice> outputSlice(String name) {
    return tensors.outputRoom(name);
  }

  /**
   * Returns an input's bytes in host memory, where Triton reads them, as a little-endian slice of a
   * {@link java.nio.MappedByteBuffer}. Call this again for each request, since an old buffer may
   * point to memory that Triton is still reading.
   *
   * <p>If an abandoned request has not settled, this returns a private copy instead, which every
   * later request of this lease copies in. To avoid that, call {@link #settle} first.
   *
   * <p>The buffer stays safe to touch after {@link #close}, because the lease's memory is then
   * never reused. That makes the next lease slower, so keep this one for many requests. In a {@link
   * Pool}, prefer {@link #write}.
   */
  public ByteBuffer input(String name) {
    return turns.run(
        turn -> {
          await(turn, Deadline.NEVER);
          if (region.isOnGpu()) {
            throw TensorLeaseException.ofTensor(
                Reason.REASON_INVALID_REQUEST,
                name,
                "is on a GPU: use write, or the lease's handle");
          }
          return memory.expose(name);
        });
  }

  /** Gives an input any shape that fits its room. This costs no call. */
  public void reshape(String name, long... shape) {
    inTurn(() -> tensors.reshape(name, shape));
  }

  /**
   * Copies a tensor in, with its shape. This is how strings and GPU memory are filled. The tensor
   * may lie anywhere in this lease, even where it is to go.
   */
  public void write(String name, Tensor tensor) {
    inTurn(() -> tensors.put(name, tensor).ifPresent(slice -> memory.write(name, slice, tensor)));
  }

  /**
   * Runs the model in place. Outputs that lie in the lease can be read until its next request or
   * its closing, and throw after that. Those of a GPU lease are copied to the host.
   */
  public Result infer() {
    return infer(Options.defaults());
  }

  /** As {@link #infer()}, with options. */
  public Result infer(Options options) {
    return infer(options, options.deadline());
  }

  Result infer(Options options, Deadline deadline) {
    return turns.run(
        turn -> {
          PendingRequest pending = prepare(turn, options, deadline);
          return result(pending, pending.send(), options);
        });
  }

  /** As {@link #infer()}, without waiting. */
  public CompletableFuture<Result> inferAsync() {
    return inferAsync(Options.defaults());
  }

  /** As {@link #infer(Options)}, without waiting. */
  public CompletableFuture<Result> inferAsync(Options options) {
    Deadline deadline = options.deadline();
    Turn turn = turns.join();
    return Threads.begin(
        work -> turn.come.thenRunAsync(work, Threads.BACKGROUND),
        deadline,
        caller ->
            CompletableFuture.completedFuture(turn)
                .thenApply(unused -> prepare(turn, options, deadline))
                .thenCompose(
                    pending -> pending.sendAsync(caller, it -> result(pending, it, options)))
                .whenComplete((result, failure) -> turn.end()));
  }

  /** Waits until no request can touch the memory, and all writes have been copied in. */
  public void settle() {
    inTurn(() -> memory.settle(Deadline.NEVER));
  }

  /** Releases the lease, to its pool if it has one. A request in flight keeps running. */
  @Override
  public void close() {
    isClosed = true;
    ownership.clean();
  }

  /** Zeroes a new lease for the caller. If that fails, the lease is closed. */
  Lease zeroed(Deadline deadline) {
    try {
      if (region.isUsed) {
        inTurn(() -> memory.zero(deadline));
      }
      return this;
    } catch (RuntimeException e) {
      close();
      throw e;
    }
  }

  private void inTurn(Runnable use) {
    turns.run(
        turn -> {
          await(turn, Deadline.NEVER);
          use.run();
          return null;
        });
  }

  private void await(Turn turn, Deadline deadline) {
    checkOpen();
    deadline.get("an earlier request to finish with the lease", turn.come);
    checkOpen();
    region.check();
  }

  private void checkOpen() {
    if (isClosed) {
      throw Region.closed();
    }
  }

  private PendingRequest prepare(Turn turn, Options options, Deadline deadline) {
    await(turn, deadline);
    memory.settle(deadline);
    checkOpen();
    PendingRequest pending =
        new PendingRequest(region.session, tensors.request(model, options), region, deadline);
    memory.keepOffUntil(pending.settled);
    latest = new Object();
    return pending;
  }

  private Result result(
      PendingRequest pending, Exchange<?, InferResponse> exchange, Options options) {
    Object request = latest;
    try {
      return pending.result(
          exchange,
          slice -> {
            if (!region.isOnGpu()) {
              return new Output(slice, request);
            }
            return new Content.InBuffer(
                options.leavesOnGpu
                    ? ByteBuffer.allocate(0)
                    : memory.download(slice, pending.deadline));
          });
    } catch (TensorLeaseException e) {
      if (e.reason() == Reason.REASON_MODEL_CHANGED) {
        model.plans.forget();
      }
      throw e;
    }
  }

  /** An output where Triton wrote it. It never gives the bytes of a later request. */
  private final class Output implements Content {
    private final Slice slice;
    private final Object request;

    Output(Slice slice, Object request) {
      this.slice = slice;
      this.request = request;
    }

    @Override
    public int size() {
      return (int) slice.getByteSize();
    }

    @Override
    public <T> T read(Function<ByteBuffer, T> reader) {
      checkIsLatest();
      T copy = region.borrow(slice, reader);
      checkIsLatest();
      return copy;
    }

    @Override
    public ByteBuffer share() {
      return read(unused -> region.expose(slice));
    }

    private void checkIsLatest() {
      checkOpen();
      if (latest != request) {
        throw new TensorLeaseException(
            Reason.REASON_INVALID_REQUEST,
            "the lease's next request has overwritten this output. Copy it before that.");
      }
    }
  }
}
