package tensorlease;

import java.util.Map;
import tensorlease.v1.DataType;
import tensorlease.v1.LayoutPart;
import tensorlease.v1.LayoutSpec;
import tensorlease.v1.LayoutTensor;
import tensorlease.v1.Reason;

/** A caller's tensors, laid out for one request: in a warm lease, unless the request is tiny. */
final class Staging implements AutoCloseable {
  /** About where a warm lease becomes faster than bytes in the request. */
  private static final int MOST_INLINE_BYTES = 1024;

  private final Model model;
  private final Session session;
  private final Map<String, Tensor> inputs;
  private final Options options;
  private final Deadline deadline;
  private final Region region;
  private final Draft draft;

  Staging(
      Model model,
      Session session,
      Map<String, Tensor> inputs,
      Options options,
      Deadline deadline) {
    this.model = model;
    this.session = session;
    this.inputs = inputs;
    this.options = options;
    this.deadline = deadline;
    var plan = plan();
    LayoutPart part = plan.getParts(0);
    boolean isTiny = part.getByteSize() <= MOST_INLINE_BYTES;
    this.region = isTiny ? null : Region.obtain(session, part, 0, deadline);
    this.draft = new Draft(plan, isTiny ? 0 : region.info().getId());
  }

  Result infer() {
    fill();
    return new Flight(session, draft.request(model, options), region, deadline)
        .infer(slice -> new Content.InBuffer(region.copy(slice, deadline)));
  }

  ResultStream stream() {
    fill();
    return new ResultStream(
        new Flight(session, draft.streamRequest(model, options), region, deadline));
  }

  @Override
  public void close() {
    if (region != null) {
      region.letGo();
    }
  }

  private void fill() {
    inputs.forEach(
        (name, tensor) ->
            draft.put(name, tensor).ifPresent(to -> region.write(to, tensor.content)));
    for (LayoutTensor input : draft.plan.getInputsList()) {
      checkIsGiven(input.getName());
    }
  }

  private tensorlease.v1.Layout plan() {
    LayoutSpec.Builder spec = LayoutSpec.newBuilder();
    inputs.forEach(
        (name, tensor) ->
            spec.addTensorsBuilder()
                .setName(name)
                .addAllShape(Draft.list(tensor.shape()))
                .setByteSize(roomForStrings(tensor)));
    options.request.getOutputsList().forEach(output -> spec.addOutputs(output.getName()));
    try {
      return model.plan(session, spec.build(), deadline);
    } catch (TensorLeaseException e) {
      // Of an input that was left out, the daemon can only say that its shape is open.
      if (e.reason() == Reason.REASON_TENSOR_MISMATCH) {
        e.tensor().ifPresent(this::checkIsGiven);
      }
      throw e;
    }
  }

  /** It is rounded up, so that texts of many lengths share a few plans. */
  private static long roomForStrings(Tensor tensor) {
    int size = tensor.content.size();
    boolean isNeeded = tensor.datatype() == DataType.DATA_TYPE_BYTES && size > MOST_INLINE_BYTES;
    return isNeeded ? Stock.sizeClass(size) : 0;
  }

  private void checkIsGiven(String name) {
    if (!inputs.containsKey(name)) {
      throw TensorLeaseException.mismatch(name, "is missing: " + model + " requires it");
    }
  }
}
