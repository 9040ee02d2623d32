package tensorlease;

import tensorlease.v1.LayoutPart;
import tensorlease.v1.ModelInfo;

/**
 * The layout of a model's lease.
 *
 * @param isSplit whether every request of the lease is split
 * @param info the model, which decides what to advise for an input that does not fit
 */
record LeasePlan(tensorlease.v1.Layout layout, boolean isSplit, ModelInfo info) {
  /** The only part, since all of a lease's tensors have one placement. */
  LayoutPart part() {
    return layout.getParts(0);
  }

  long revision() {
    return layout.getModelRevision();
  }

  String adviceFor(long[] shape) {
    int most = info.getStateful() ? Math.min(info.getMaxBatchSize(), 1) : info.getMaxBatchSize();
    if (isSplit || most == 0 || shape.length == 0 || shape[0] <= most) {
      return "Lease a larger layout";
    }
    return info.getStateful() || info.getDecoupled()
        ? "The model takes a batch of at most " + most
        : "Lease a larger layout with split(), since the model's max_batch_size is " + most;
  }
}
