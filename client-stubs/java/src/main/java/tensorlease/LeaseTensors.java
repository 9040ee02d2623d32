package tensorlease;

import static tensorlease.TensorLeaseException.mismatch;

import com.google.common.primitives.Longs;
import com.google.protobuf.ByteString;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Optional;
import tensorlease.v1.DataType;
import tensorlease.v1.InferRequest;
import tensorlease.v1.LayoutTensor;
import tensorlease.v1.Reason;
import tensorlease.v1.Slice;

/** The tensors of a lease's next request. */
final class LeaseTensors {
  final LeasePlan plan;

  private final long leaseId;
  private final Map<String, tensorlease.v1.Tensor.Builder> inputs = new LinkedHashMap<>();

  /** A request in which every input has its largest shape. */
  LeaseTensors(LeasePlan plan, long leaseId) {
    this.plan = plan;
    this.leaseId = leaseId;
    for (LayoutTensor room : plan.layout().getInputsList()) {
      var input = tensorlease.v1.Tensor.newBuilder().setName(room.getName());
      input.setDatatype(room.getDatatype()).addAllShape(room.getShapeList());
      sliceOf(room).ifPresent(input::setSlice);
      inputs.put(room.getName(), input);
    }
  }

  /** Where an input of numbers lies, at its present shape. */
  synchronized Slice present(String name) {
    var input = input(name);
    if (input.getDatatype() == DataType.DATA_TYPE_BYTES) {
      throw mismatch(name, "holds strings, which have no buffer: use write");
    }
    long[] shape = Longs.toArray(input.getShapeList());
    return fit(name, shape, Tensor.byteSize(name, input.getDatatype(), shape)).orElseThrow();
  }

  synchronized void reshape(String name, long[] shape) {
    fit(name, shape, Tensor.byteSize(name, input(name).getDatatype(), shape));
    input(name).clearShape().addAllShape(Longs.asList(shape));
  }

  /** Takes a tensor's shape, and says where in the lease its bytes go, unless they go inline. */
  synchronized Optional<Slice> put(String name, Tensor tensor) {
    DataType datatype = input(name).getDatatype();
    if (datatype != tensor.datatype()) {
      throw mismatch(
          name, "is " + Tensor.name(datatype) + ", not " + Tensor.name(tensor.datatype()));
    }
    tensor.checkFillsShape(name);
    Optional<Slice> slice = fit(name, tensor.shape(), tensor.content.size());
    input(name).clearShape().addAllShape(Longs.asList(tensor.shape()));
    if (slice.isEmpty()) {
      input(name).setData(tensor.content.<ByteString>read(ByteString::copyFrom));
    }
    return slice;
  }

  synchronized Optional<Slice> inputRoom(String name) {
    return Optional.of(input(name)).filter(input -> input.hasSlice()).map(it -> it.getSlice());
  }

  Optional<Slice> outputRoom(String name) {
    return plan.layout().getOutputsList().stream()
        .filter(room -> room.getName().equals(name))
        .findFirst()
        .flatMap(this::sliceOf);
  }

  synchronized InferRequest.Builder request(Model model, Options options) {
    InferRequest.Builder request = options.requestTo(model);
    inputs.values().forEach(request::addInputs);
    if (request.getOutputsCount() == 0) {
      plan.layout()
          .getOutputsList()
          .forEach(room -> request.addOutputsBuilder().setName(room.getName()));
    }
    for (var output : request.getOutputsBuilderList()) {
      if (output.getClassification() == 0) {
        outputRoom(output.getName()).ifPresent(output::setSlice);
      }
    }
    return request.setModelRevision(plan.revision()).setSplit(request.getSplit() || plan.isSplit());
  }

  private tensorlease.v1.Tensor.Builder input(String name) {
    var input = inputs.get(name);
    if (input == null) {
      throw TensorLeaseException.ofTensor(
          Reason.REASON_TENSOR_UNKNOWN, name, "is not among the inputs " + inputs.keySet());
    }
    return input;
  }

  /** The start of an input's room, if it has any. */
  private Optional<Slice> fit(String name, long[] shape, long size) {
    Optional<Slice> room = inputRoom(name);
    if (room.isPresent() && size > room.get().getByteSize()) {
      throw mismatch(
          name,
          "of shape %s needs %d bytes, but the lease has %d for it. %s."
              .formatted(
                  Arrays.toString(shape), size, room.get().getByteSize(), plan.adviceFor(shape)));
    }
    return room.map(slice -> slice.toBuilder().setByteSize(size).build());
  }

  private Optional<Slice> sliceOf(LayoutTensor room) {
    return room.hasSlice()
        ? Optional.of(room.getSlice().toBuilder().setLeaseId(leaseId).build())
        : Optional.empty();
  }
}
