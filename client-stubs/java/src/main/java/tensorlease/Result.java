package tensorlease;

import com.google.common.primitives.Longs;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.function.Function;
import tensorlease.v1.InferResponse;
import tensorlease.v1.Parameter;
import tensorlease.v1.Reason;
import tensorlease.v1.Slice;

/**
 * What a model answered.
 *
 * @param outputs by name, in the order that they were asked for, or else the model's
 * @param version the version of the model that ran
 * @param id the request's {@linkplain Options#id id}
 * @param parameters from the model: each a Boolean, Long, Double or String
 */
public record Result(
    Map<String, Tensor> outputs, String version, String id, Map<String, Object> parameters) {

  /** An output. It throws if there is none of that name, as when the model left it out. */
  public Tensor get(String name) {
    Tensor tensor = outputs.get(name);
    if (tensor == null) {
      throw TensorLeaseException.ofTensor(
          Reason.REASON_TENSOR_UNKNOWN, name, "is not among the outputs " + outputs.keySet());
    }
    return tensor;
  }

  static Result of(InferResponse response, Function<Slice, Content> find) {
    Map<String, Tensor> outputs = new LinkedHashMap<>();
    for (var output : response.getOutputsList()) {
      Content content =
          output.hasSlice()
              ? find.apply(output.getSlice())
              : new Content.InBuffer(output.getData().asReadOnlyByteBuffer());
      long[] shape = Longs.toArray(output.getShapeList());
      outputs.put(output.getName(), new Tensor(output.getDatatype(), shape, content));
    }
    Map<String, Object> parameters = new LinkedHashMap<>();
    response.getParametersMap().forEach((name, value) -> parameters.put(name, valueOf(value)));
    return new Result(
        Collections.unmodifiableMap(outputs),
        response.getVersion(),
        response.getId(),
        Collections.unmodifiableMap(parameters));
  }

  private static Object valueOf(Parameter parameter) {
    return switch (parameter.getValueCase()) {
      case BOOL_VALUE -> parameter.getBoolValue();
      case INT_VALUE -> parameter.getIntValue();
      case DOUBLE_VALUE -> parameter.getDoubleValue();
      default -> parameter.getStringValue();
    };
  }
}
