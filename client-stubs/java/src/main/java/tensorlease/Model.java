package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getDescribeModelMethod;
import static tensorlease.v1.TensorLeaseServiceGrpc.getPlanLayoutMethod;

import java.time.Duration;
import java.util.EnumSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Function;
import java.util.function.Supplier;
import tensorlease.v1.DescribeModelRequest;
import tensorlease.v1.LayoutSpec;
import tensorlease.v1.ModelInfo;
import tensorlease.v1.PlanLayoutRequest;
import tensorlease.v1.Reason;

/** A model in Triton, from {@link Client#model}. Any thread may use it. */
public final class Model {
  /** A caller who finds a lease unfit sends nothing, so no error would tell of a reload. */
  private static final Duration PLAN_LIFE = Duration.ofSeconds(1);

  private static final int MOST_PLANS = 1024;
  private static final AtomicLong sequenceHandles = new AtomicLong();
  private static final Set<Reason> SIGNS_OF_STALENESS =
      EnumSet.of(
          Reason.REASON_LEASE_LOST,
          Reason.REASON_MODEL_CHANGED,
          Reason.REASON_TENSOR_MISMATCH,
          Reason.REASON_TENSOR_UNKNOWN);

  private record Remembered(tensorlease.v1.Layout plan, Deadline expiry) {}

  final Client client;
  private final String name;
  private final String version;
  private final Map<LayoutSpec, Remembered> plans = new ConcurrentHashMap<>();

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

  /** Its tensors and traits, as they are now. */
  public ModelInfo describe() {
    return describeBy(Deadline.NEVER);
  }

  /**
   * Runs the model once. Large inputs are copied into a lease that the client keeps warm. The
   * outputs are the caller's for good.
   */
  public Result infer(Map<String, Tensor> inputs) {
    return infer(inputs, Options.defaults());
  }

  /** As {@link #infer(Map)}, with options. */
  public Result infer(Map<String, Tensor> inputs, Options options) {
    return inferBy(inputs, options, options.deadline());
  }

  /** As {@link #infer(Map)}, without waiting. Leave the inputs alone until it is done. */
  public CompletableFuture<Result> inferAsync(Map<String, Tensor> inputs) {
    return inferAsync(inputs, Options.defaults());
  }

  /** As {@link #inferAsync(Map)}, with options. */
  public CompletableFuture<Result> inferAsync(Map<String, Tensor> inputs, Options options) {
    Deadline deadline = options.deadline();
    return Threads.async(
        client.executor,
        deadline,
        () -> {
          deadline.check("a thread of the executor");
          return inferBy(inputs, options, deadline);
        });
  }

  /** Runs a decoupled model, which answers any number of times. */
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
    return leaseBy(layout, Deadline.NEVER).zeroed(Deadline.NEVER);
  }

  /** Leases {@code size} layouts, for concurrent callers to take turns with. */
  public Pool pool(int size, Layout layout) {
    return new Pool(this, size, layout);
  }

  /** Begins a sequence of requests to a stateful model. The daemon picks its id. */
  public Sequence sequence() {
    long handle = sequenceHandles.incrementAndGet();
    return new Sequence(this, tensorlease.v1.Sequence.newBuilder().setHandle(handle));
  }

  /** Begins a sequence with an id of the caller's, which is read as unsigned: 1 to 2^64-1. */
  public Sequence sequence(long id) {
    return new Sequence(this, tensorlease.v1.Sequence.newBuilder().setId(id));
  }

  /** Begins a sequence with an id of the caller's. */
  public Sequence sequence(String id) {
    return new Sequence(this, tensorlease.v1.Sequence.newBuilder().setTextId(id));
  }

  @Override
  public String toString() {
    return "model \"" + name + "\"" + (version.isEmpty() ? "" : " version " + version);
  }

  Result inferBy(Map<String, Tensor> inputs, Options options, Deadline deadline) {
    return afresh(
        deadline,
        session -> {
          try (Staging staging = new Staging(this, session, inputs, options, deadline)) {
            return staging.infer();
          }
        });
  }

  ResultStream streamBy(Map<String, Tensor> inputs, Options options, Deadline deadline) {
    return afresh(
        deadline,
        session -> {
          try (Staging staging = new Staging(this, session, inputs, options, deadline)) {
            return staging.stream();
          }
        });
  }

  /** The lease has yet to be {@linkplain Lease#zeroed zeroed}. */
  Lease leaseBy(Layout layout, Deadline deadline) {
    return afresh(
        deadline,
        session -> {
          var plan = plan(session, layout.spec, deadline);
          Region region = Region.obtain(session, plan.getParts(0), layout.waitMicros, deadline);
          return new Lease(this, plan, region);
        });
  }

  tensorlease.v1.Layout plan(Session session, LayoutSpec spec, Deadline deadline) {
    session.check();
    Remembered known = plans.get(spec);
    if (known != null && !known.expiry().hasPassed()) {
      return known.plan();
    }
    var request = PlanLayoutRequest.newBuilder();
    request.setLayout(spec.toBuilder().setModel(name).setVersion(version));
    var plan =
        session
            .call(
                getPlanLayoutMethod(),
                () -> request.setTimeoutUs(deadline.micros()).build(),
                deadline)
            .getLayout();
    if (plans.size() >= MOST_PLANS) {
      forgetPlans();
    }
    plans.put(spec, new Remembered(plan, Deadline.after(PLAN_LIFE)));
    return plan;
  }

  /** Whether a reload has outdated a lease. If that cannot be found out, its request will tell. */
  boolean hasOutgrown(Lease lease, Layout layout, Deadline deadline) {
    try {
      var latest = plan(lease.region.session, layout.spec, deadline);
      return latest.getModelRevision() != lease.draft.plan.getModelRevision();
    } catch (TensorLeaseException e) {
      return SIGNS_OF_STALENESS.contains(e.reason());
    }
  }

  void forgetPlans() {
    plans.clear();
  }

  private ModelInfo describeBy(Deadline deadline) {
    var request = DescribeModelRequest.newBuilder().setModel(name).setVersion(version);
    Supplier<DescribeModelRequest> timed = () -> request.setTimeoutUs(deadline.micros()).build();
    return client.ask(getDescribeModelMethod(), timed, deadline).getModel();
  }

  /** Makes an attempt, and a second if a remembered plan, lease or session may be to blame. */
  private <T> T afresh(Deadline deadline, Function<Session, T> attempt) {
    try {
      return attempt.apply(client.session());
    } catch (TensorLeaseException e) {
      if (!e.isNotRun() || !SIGNS_OF_STALENESS.contains(e.reason())) {
        throw e;
      }
    }
    forgetPlans();
    // This makes the daemon look at the model now, which planning does not.
    describeBy(deadline);
    return attempt.apply(client.session());
  }
}
