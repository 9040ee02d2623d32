package tensorlease;

import com.google.common.primitives.Longs;
import com.google.protobuf.ByteString;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import tensorlease.v1.InferRequest;
import tensorlease.v1.InferResponse;
import tensorlease.v1.Reason;
import tensorlease.v1.Slice;

/** A request on the caller's own tensors, which go inline or are packed into an idle lease. */
final class RequestBuilder {
  /** Inputs or outputs of up to this total size are sent inline. */
  private static final int INLINE_BYTES = 4096;

  /** Inputs of up to this go inline if they get no lease. The daemon takes requests of 64 MiB. */
  private static final int MOST_INLINE_BYTES = 63 << 20;

  private static final int ALIGNMENT = 64;

  private final Model model;
  private final Map<String, Tensor> inputs;
  private final Options options;
  private final Deadline deadline;

  /** What the inputs take of a lease, or 0 if they go inline. */
  private final long packedBytes;

  private boolean isStream;

  RequestBuilder(Model model, Map<String, Tensor> inputs, Options options, Deadline deadline) {
    this.model = model;
    this.inputs = inputs;
    this.options = options;
    this.deadline = deadline;
    long total = 0;
    for (var input : inputs.entrySet()) {
      input.getValue().checkFillsShape(input.getKey());
      total += input.getValue().content.size();
    }
    this.packedBytes = total > INLINE_BYTES ? packedSize(inputs) : 0;
  }

  /** Whether these inputs are too large to go inline, and so may wait for another request. */
  static boolean mustFit(Map<String, Tensor> inputs) {
    return packedSize(inputs) > MOST_INLINE_BYTES;
  }

  Result infer() {
    return send(outputRoom(), pending -> result(pending, pending.send()));
  }

  /** Returns once the request is on its way. It is cancelled if {@code caller} is done first. */
  CompletableFuture<Result> inferAsync(CompletableFuture<?> caller) {
    Function<PendingRequest, CompletableFuture<Result>> run =
        pending -> pending.sendAsync(caller, exchange -> result(pending, exchange));
    return send(outputRoom(), run)
        .exceptionallyCompose(
            e ->
                isLost(e.getCause())
                    ? attempt(outputRoom(), run)
                    : CompletableFuture.failedFuture(e));
  }

  ResultStream stream() {
    isStream = true;
    return send(0, ResultStream::new);
  }

  private long outputRoom() {
    // Java maps under 2 GiB.
    long room = Math.min(model.outputRoom, Integer.MAX_VALUE - packedBytes);
    return room > INLINE_BYTES ? room : 0;
  }

  private Result result(PendingRequest pending, Exchange<?, InferResponse> exchange) {
    Result result = pending.result(exchange, slice -> new Content.InBuffer(pending.copy(slice)));
    model.outputRoom = Math.max(pending.roomWanted(), model.outputRoom / 2);
    return result;
  }

  private static boolean isLost(Throwable failure) {
    return failure instanceof TensorLeaseException e
        && e.isNotRun()
        && e.reason() == Reason.REASON_LEASE_LOST;
  }

  /** Makes an attempt, and a second if its idle lease or its session turns out to be lost. */
  private <T> T send(long room, Function<PendingRequest, T> run) {
    try {
      return attempt(room, run);
    } catch (TensorLeaseException e) {
      if (!isLost(e)) {
        throw e;
      }
      return attempt(room, run);
    }
  }

  private <T> T attempt(long room, Function<PendingRequest, T> run) {
    Session session = model.client.session();
    session.check();
    Region withRoom = room > 0 ? session.scratch.takeIfFree(packedBytes + room, deadline) : null;
    Region region = withRoom == null && packedBytes > 0 ? takeForInputs(session) : withRoom;
    if (isStream && region != null) {
      session.scratch.forget(region); // Its reader may be the one who waits.
    }
    try {
      InferRequest.Builder request = build(region);
      if (withRoom != null) {
        request.setOutputRoom(withRoom.slice(packedBytes, room));
      }
      return run.apply(new PendingRequest(session, request, region, deadline));
    } finally {
      if (region != null) {
        region.letGo();
      }
    }
  }

  private InferRequest.Builder build(Region region) {
    InferRequest.Builder request = options.requestTo(model);
    long offset = 0;
    for (var entry : inputs.entrySet()) {
      Tensor tensor = entry.getValue();
      var input = request.addInputsBuilder().setName(entry.getKey());
      input.setDatatype(tensor.datatype()).addAllShape(Longs.asList(tensor.shape()));
      if (packedBytes == 0 || region == null || tensor.content.size() == 0) {
        input.setData(tensor.content.<ByteString>read(ByteString::copyFrom));
      } else {
        Slice slice = region.slice(offset, tensor.content.size());
        region.write(slice, tensor.content);
        input.setSlice(slice);
        offset += packedSize(tensor);
      }
    }
    return request;
  }

  private Region takeForInputs(Session session) {
    return packedBytes > MOST_INLINE_BYTES
        ? session.scratch.takeInTurn(packedBytes, deadline)
        : session.scratch.takeIfFree(packedBytes, deadline);
  }

  private static long packedSize(Map<String, Tensor> inputs) {
    long size = 0;
    for (Tensor tensor : inputs.values()) {
      size += packedSize(tensor);
    }
    return size;
  }

  private static long packedSize(Tensor tensor) {
    return (tensor.content.size() + ALIGNMENT - 1L) / ALIGNMENT * ALIGNMENT;
  }
}
