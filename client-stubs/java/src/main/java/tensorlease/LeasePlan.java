package tensorlease;

import tensorlease.v1.LayoutPart;

/**
 * The layout of a model's lease.
 *
 * @param isSplit whether every request of the lease is split
 * @param maxBatchSize the model's, which decides what to advise for an input that does not fit
 */
record LeasePlan(tensorlease.v1.Layout layout, boolean isSplit, int maxBatchSize) {
  /** The only part, since all of a lease's tensors have one placement. */
  LayoutPart part() {
    return layout.getParts(0);
  }

  long revision() {
    return layout.getModelRevision();
  }

  String adviceFor(long[] shape) {
    boolean needsSplit =
        !isSplit && maxBatchSize > 0 && shape.length > 0 && shape[0] > maxBatchSize;
    return needsSplit
        ? "Lease a larger layout with split(), since the model's max_batch_size is " + maxBatchSize
        : "Lease a larger layout";
  }
}
