package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getPlanLayoutMethod;

import java.time.Duration;
import java.util.EnumSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Supplier;
import tensorlease.v1.LayoutSpec;
import tensorlease.v1.PlanLayoutRequest;
import tensorlease.v1.Reason;

/** Makes a model's leases. It remembers their layouts, so that one from the cache costs no call. */
final class LeasePlans {
  /** Errors would not reveal a reload: a caller whose inputs do not fit sends no request. */
  private static final Duration PLAN_LIFE = Duration.ofSeconds(1);

  private static final int MOST_PLANS = 1024;
  private static final Set<Reason> SIGNS_OF_STALENESS =
      EnumSet.of(
          Reason.REASON_LEASE_LOST,
          Reason.REASON_MODEL_CHANGED,
          Reason.REASON_TENSOR_MISMATCH,
          Reason.REASON_TENSOR_UNKNOWN);

  private record Remembered(LeasePlan plan, Deadline expiry) {}

  private final Model model;
  private final Map<LayoutSpec, Remembered> plans = new ConcurrentHashMap<>();

  LeasePlans(Model model) {
    this.model = model;
  }

  /** The lease has yet to be {@linkplain Lease#zeroed zeroed}. */
  Lease lease(Layout layout, Deadline deadline) {
    try {
      return tryLease(layout, deadline);
    } catch (TensorLeaseException e) {
      if (!SIGNS_OF_STALENESS.contains(e.reason())) {
        throw e;
      }
    }
    forget();
    // This refreshes the daemon's description of the model, which PlanLayout does not.
    model.describeBy(deadline);
    return tryLease(layout, deadline);
  }

  /** Whether a reload has outdated a lease. If that cannot be found out, its request will tell. */
  boolean isOutdated(Lease lease, Layout layout, Deadline deadline) {
    try {
      LeasePlan latest = plan(lease.region.session, layout.spec, deadline);
      return latest.revision() != lease.tensors.plan.revision();
    } catch (TensorLeaseException e) {
      return SIGNS_OF_STALENESS.contains(e.reason());
    }
  }

  void forget() {
    plans.clear();
  }

  private Lease tryLease(Layout layout, Deadline deadline) {
    Session session = model.client.session();
    LeasePlan plan = plan(session, layout.spec, deadline);
    return new Lease(model, plan, Region.obtain(session, plan.part(), layout.waitMicros, deadline));
  }

  private LeasePlan plan(Session session, LayoutSpec spec, Deadline deadline) {
    session.check();
    Remembered known = plans.get(spec);
    if (known != null && !known.expiry().hasPassed()) {
      return known.plan();
    }
    var request = PlanLayoutRequest.newBuilder();
    request.setLayout(spec.toBuilder().setModel(model.name()).setVersion(model.version()));
    Supplier<PlanLayoutRequest> timed = () -> request.setTimeoutUs(deadline.micros()).build();
    var layout = session.call(getPlanLayoutMethod(), timed, deadline).getLayout();
    var info = model.describeAt(layout.getModelRevision(), deadline);
    LeasePlan plan = new LeasePlan(layout, spec.getSplit(), info);
    if (plans.size() >= MOST_PLANS) {
      forget();
    }
    plans.put(spec, new Remembered(plan, Deadline.after(PLAN_LIFE)));
    return plan;
  }
}
