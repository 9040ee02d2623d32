package tensorlease;

import static tensorlease.TensorLeaseException.mismatch;

import com.google.common.math.LongMath;
import com.google.common.primitives.Longs;
import com.google.protobuf.ByteString;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import tensorlease.v1.DataType;
import tensorlease.v1.InferRequest;
import tensorlease.v1.LayoutTensor;
import tensorlease.v1.Reason;
import tensorlease.v1.Slice;

/** A request that is being put together by a plan. */
final class Draft {
  final tensorlease.v1.Layout plan;

  /** 0 if every tensor travels inline. */
  private final long leaseId;

  private final Map<String, tensorlease.v1.Tensor.Builder> inputs = new LinkedHashMap<>();

  /** A request in which every input has its largest shape. */
  Draft(tensorlease.v1.Layout plan, long leaseId) {
    this.plan = plan;
    this.leaseId = leaseId;
    for (LayoutTensor room : plan.getInputsList()) {
      var input = tensorlease.v1.Tensor.newBuilder().setName(room.getName());
      input.setDatatype(room.getDatatype()).addAllShape(room.getShapeList());
      sliceOf(room).ifPresent(input::setSlice);
      inputs.put(room.getName(), input);
    }
  }

  static List<Long> list(long[] shape) {
    return Longs.asList(shape);
  }

  static long[] array(List<Long> shape) {
    return Longs.toArray(shape);
  }

  /** Where an input of numbers lies, at its present shape. */
  synchronized Slice present(String name) {
    var input = input(name);
    if (input.getDatatype() == DataType.DATA_TYPE_BYTES) {
      throw mismatch(name, "holds strings, which have no buffer: use write");
    }
    return fit(name, byteSize(name, array(input.getShapeList()))).orElseThrow();
  }

  synchronized void reshape(String name, long[] shape) {
    fit(name, byteSize(name, shape));
    input(name).clearShape().addAllShape(list(shape));
  }

  /** Takes a tensor's shape, and says where in the lease its bytes go, unless they go inline. */
  synchronized Optional<Slice> put(String name, Tensor tensor) {
    DataType datatype = input(name).getDatatype();
    if (datatype != tensor.datatype()) {
      throw mismatch(
          name, "is " + Tensor.name(datatype) + ", not " + Tensor.name(tensor.datatype()));
    }
    long needed = byteSize(name, tensor.shape());
    int given = tensor.content.size();
    if (datatype != DataType.DATA_TYPE_BYTES && needed != given) {
      String shape = Arrays.toString(tensor.shape());
      throw mismatch(
          name, "of shape %s needs %d bytes, but has %d".formatted(shape, needed, given));
    }
    Optional<Slice> slice = fit(name, given);
    input(name).clearShape().addAllShape(list(tensor.shape()));
    if (slice.isEmpty()) {
      input(name).setData(tensor.content.<ByteString>read(ByteString::copyFrom));
    }
    return slice;
  }

  synchronized Optional<Slice> inputRoom(String name) {
    return Optional.of(input(name)).filter(input -> input.hasSlice()).map(it -> it.getSlice());
  }

  Optional<Slice> outputRoom(String name) {
    return plan.getOutputsList().stream()
        .filter(room -> room.getName().equals(name))
        .findFirst()
        .flatMap(this::sliceOf);
  }

  /** The request, with no output in the lease: a reload of the model then does no harm. */
  synchronized InferRequest.Builder streamRequest(Model model, Options options) {
    InferRequest.Builder request = options.request.toBuilder();
    inputs.values().forEach(request::addInputs);
    return request.setModel(model.name()).setVersion(model.version());
  }

  InferRequest.Builder request(Model model, Options options) {
    InferRequest.Builder request = streamRequest(model, options);
    if (request.getOutputsCount() == 0) {
      plan.getOutputsList().forEach(room -> request.addOutputsBuilder().setName(room.getName()));
    }
    for (var output : request.getOutputsBuilderList()) {
      if (output.getClassification() == 0) {
        outputRoom(output.getName()).ifPresent(output::setSlice);
      }
    }
    return request.setModelRevision(plan.getModelRevision());
  }

  private tensorlease.v1.Tensor.Builder input(String name) {
    var input = inputs.get(name);
    if (input == null) {
      throw TensorLeaseException.ofTensor(
          Reason.REASON_TENSOR_UNKNOWN, name, "is not among the inputs " + inputs.keySet());
    }
    return input;
  }

  private long byteSize(String name, long[] shape) {
    if (Arrays.stream(shape).anyMatch(size -> size < 0)) {
      throw mismatch(name, "has a negative dimension: " + Arrays.toString(shape));
    }
    int width = Tensor.width(input(name).getDatatype());
    return Arrays.stream(shape).reduce(width, LongMath::saturatedMultiply);
  }

  /** The start of an input's room, if it has any. */
  private Optional<Slice> fit(String name, long size) {
    Optional<Slice> room = inputRoom(name);
    if (room.isPresent() && size > room.get().getByteSize()) {
      throw mismatch(
          name,
          "needs %d bytes, but the lease has %d for it. Lease a larger layout."
              .formatted(size, room.get().getByteSize()));
    }
    return room.map(slice -> slice.toBuilder().setByteSize(size).build());
  }

  private Optional<Slice> sliceOf(LayoutTensor room) {
    return leaseId != 0 && room.hasSlice()
        ? Optional.of(room.getSlice().toBuilder().setLeaseId(leaseId).build())
        : Optional.empty();
  }
}
