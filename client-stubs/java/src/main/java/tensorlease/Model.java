package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getDescribeModelMethod;

import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Supplier;
import tensorlease.v1.DescribeModelRequest;
import tensorlease.v1.ModelInfo;

/** A model in Triton, from {@link Client#model}. It is thread-safe. */
public final class Model {
  private static final AtomicLong sequenceHandles = new AtomicLong();

  final Client client;
  final LeasePlans plans = new LeasePlans(this);

  /** The bytes that its outputs are likely to need, going by the last replies. */
  volatile long outputRoom;

  private final String name;
  private final String version;
  private volatile ModelInfo lastDescription = ModelInfo.getDefaultInstance();

  Model(Client client, String name, String version) {
    this.client = client;
    this.name = name;
    this.version = version;
  }

  /** Its name. */
  public String name() {
    return name;
  }

  /** Its version, or "" if Triton picks. */
  public String version() {
    return version;
  }

  /** Asks for the model's current inputs, outputs and properties. */
  public ModelInfo describe() {
    return describeBy(Deadline.NEVER);
  }

  /**
   * Runs the model once, and returns outputs that the caller may keep. Inputs of over 4,096 bytes
   * in total are copied to a cached lease. Large outputs use it too, once a response has shown
   * their size. If there is no room, inputs of up to 63 MiB go in the request, and larger ones wait
   * for the leases of this client's earlier requests.
   */
  public Result infer(Map<String, Tensor> inputs) {
    return infer(inputs, Options.defaults());
  }

  /** As {@link #infer(Map)}, with options. */
  public Result infer(Map<String, Tensor> inputs, Options options) {
    return inferBy(inputs, options, options.deadline());
  }

  /** As {@link #infer(Map)}, without waiting. Do not change the inputs until it is done. */
  public CompletableFuture<Result> inferAsync(Map<String, Tensor> inputs) {
    return inferAsync(inputs, Options.defaults());
  }

  /** As {@link #inferAsync(Map)}, with options. */
  public CompletableFuture<Result> inferAsync(Map<String, Tensor> inputs, Options options) {
    Deadline deadline = options.deadline();
    if (client.executor == null) {
      return Threads.begin(
          RequestBuilder.mustFit(inputs) ? Threads.BACKGROUND : Threads.SHARED,
          deadline,
          caller -> new RequestBuilder(this, inputs, options, deadline).inferAsync(caller));
    }
    return Threads.async(
        client.executor,
        deadline,
        () -> {
          deadline.check("a thread of the executor");
          return inferBy(inputs, options, deadline);
        });
  }

  /** Runs a decoupled model, and returns the stream of its responses. */
  public ResultStream stream(Map<String, Tensor> inputs) {
    return stream(inputs, Options.defaults());
  }

  /** As {@link #stream(Map)}, with options. A timeout is for the whole stream. */
  public ResultStream stream(Map<String, Tensor> inputs, Options options) {
    return streamBy(inputs, options, options.deadline());
  }

  /** Leases memory for a model whose shapes are fixed. */
  public Lease lease() {
    return lease(Layout.defaults());
  }

  /** Leases memory for the largest request that will be made, to fill and run in place. */
  public Lease lease(Layout layout) {
    return plans.lease(layout, Deadline.NEVER).zeroed(Deadline.NEVER);
  }

  /** Leases {@code size} layouts, for concurrent callers to take turns with. */
  public Pool pool(int size, Layout layout) {
    return new Pool(this, size, layout);
  }

  /** Begins a sequence of requests to a stateful model. The daemon picks its id. */
  public Sequence sequence() {
    long handle = sequenceHandles.incrementAndGet();
    return new Sequence(this, tensorlease.v1.Sequence.newBuilder().setHandle(handle), true);
  }

  /** Begins a sequence with an id of the caller's, which is read as unsigned: 1 to 2^64-1. */
  public Sequence sequence(long id) {
    return new Sequence(this, tensorlease.v1.Sequence.newBuilder().setId(id), true);
  }

  /** Begins a sequence with an id of the caller's. */
  public Sequence sequence(String id) {
    return new Sequence(this, tensorlease.v1.Sequence.newBuilder().setTextId(id), true);
  }

  /**
   * Opens a sequence that belongs to the user, so that the user's processes can take turns. With
   * {@code start}, the first step starts or restarts it, and otherwise continues it. Closing leaves
   * it open, so mark its last step.
   */
  public Sequence sharedSequence(long id, boolean start) {
    var name = tensorlease.v1.Sequence.newBuilder().setId(id).setShared(true);
    return new Sequence(this, name, start);
  }

  /** As {@link #sharedSequence(long, boolean)}, with an id of text. */
  public Sequence sharedSequence(String id, boolean start) {
    var name = tensorlease.v1.Sequence.newBuilder().setTextId(id).setShared(true);
    return new Sequence(this, name, start);
  }

  @Override
  public String toString() {
    return "model \"" + name + "\"" + (version.isEmpty() ? "" : " version " + version);
  }

  Result inferBy(Map<String, Tensor> inputs, Options options, Deadline deadline) {
    return new RequestBuilder(this, inputs, options, deadline).infer();
  }

  ResultStream streamBy(Map<String, Tensor> inputs, Options options, Deadline deadline) {
    return new RequestBuilder(this, inputs, options, deadline).stream();
  }

  ModelInfo describeBy(Deadline deadline) {
    var request = DescribeModelRequest.newBuilder().setModel(name).setVersion(version);
    Supplier<DescribeModelRequest> timed = () -> request.setTimeoutUs(deadline.micros()).build();
    ModelInfo info = client.ask(getDescribeModelMethod(), timed, deadline).getModel();
    lastDescription = info;
    return info;
  }

  /** The last description if it is of that revision, or else a new one. */
  ModelInfo describeAt(long revision, Deadline deadline) {
    ModelInfo known = lastDescription;
    return known.getRevision() == revision ? known : describeBy(deadline);
  }
}
