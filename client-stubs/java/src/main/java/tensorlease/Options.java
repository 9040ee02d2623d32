package tensorlease;

import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.Map;
import java.util.function.Consumer;
import tensorlease.v1.InferRequest;
import tensorlease.v1.Parameter;

/** The options of one request. It is immutable: each method returns a changed copy. */
public final class Options {
  private static final Options DEFAULTS =
      new Options(InferRequest.getDefaultInstance(), ChronoUnit.FOREVER.getDuration(), false);

  final InferRequest request;
  final boolean leavesOnGpu;
  private final Duration timeout;

  private Options(InferRequest request, Duration timeout, boolean leavesOnGpu) {
    this.request = request;
    this.timeout = timeout;
    this.leavesOnGpu = leavesOnGpu;
  }

  /** No timeout, and all outputs. */
  public static Options defaults() {
    return DEFAULTS;
  }

  /**
   * Fails with {@code TIMEOUT} after this long. The daemon drops a request that expires in its
   * queue, but one that has reached Triton keeps running. If the daemon is frozen, the call fails
   * 50 ms late.
   */
  public Options timeout(Duration timeout) {
    return new Options(request, timeout, leavesOnGpu);
  }

  /** The longest wait in the daemon's queue, and in Triton's if the model allows. */
  public Options queueTimeout(Duration timeout) {
    return with(request -> request.setQueueTimeoutUs(Deadline.micros(timeout)));
  }

  /** Triton's request id, for its logs and traces. */
  public Options id(String id) {
    return with(request -> request.setId(id));
  }

  /** Triton's priority level; 1 is the highest. */
  public Options priority(long level) {
    return with(request -> request.setPriority(level));
  }

  /** A parameter for the model. */
  public Options parameter(String name, boolean value) {
    return with(name, Parameter.newBuilder().setBoolValue(value));
  }

  /** A parameter for the model. */
  public Options parameter(String name, long value) {
    return with(name, Parameter.newBuilder().setIntValue(value));
  }

  /** A parameter for the model. */
  public Options parameter(String name, double value) {
    return with(name, Parameter.newBuilder().setDoubleValue(value));
  }

  /** A parameter for the model. */
  public Options parameter(String name, String value) {
    return with(name, Parameter.newBuilder().setStringValue(value));
  }

  /** Adds HTTP or gRPC headers to send to Triton. */
  public Options headers(Map<String, String> headers) {
    return with(request -> request.putAllHeaders(headers));
  }

  /**
   * Allows any number of rows, which must be independent of each other. The daemon sends them in
   * batches of the model's {@code max_batch_size}, and joins the outputs in order. An empty batch
   * returns empty outputs.
   */
  public Options split() {
    return with(request -> request.setSplit(true));
  }

  /** W3C trace context. */
  public Options trace(String traceparent, String tracestate) {
    return with(request -> request.setTraceparent(traceparent).setTracestate(tracestate));
  }

  /** Asks for this output. Once any is named, only those come back. */
  public Options output(String name) {
    return classes(name, 0);
  }

  /** As {@link #output}, but asks for its top classes, as strings "score:index:label". */
  public Options classes(String name, int count) {
    return with(request -> request.addOutputsBuilder().setName(name).setClassification(count));
  }

  /** Makes this step the last of its {@link Sequence}. */
  public Options lastStep() {
    return with(request -> request.setSequenceEnd(true));
  }

  /**
   * Does not copy a GPU lease's outputs to the host: they come with a shape and no bytes. Find them
   * with {@link Lease#outputSlice}.
   */
  public Options leaveOnGpu() {
    return new Options(request, timeout, true);
  }

  Deadline deadline() {
    return Deadline.after(timeout);
  }

  InferRequest.Builder requestTo(Model model) {
    return request.toBuilder().setModel(model.name()).setVersion(model.version());
  }

  Options with(Consumer<InferRequest.Builder> change) {
    InferRequest.Builder changed = request.toBuilder();
    change.accept(changed);
    return new Options(changed.build(), timeout, leavesOnGpu);
  }

  private Options with(String name, Parameter.Builder value) {
    return with(request -> request.putParameters(name, value.build()));
  }
}
