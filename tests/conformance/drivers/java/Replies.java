import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import tensorlease.Result;
import tensorlease.Tensor;
import tensorlease.TensorLeaseException;
import tensorlease.v1.DataType;
import tensorlease.v1.ModelInfo;
import tensorlease.v1.TensorSpec;

/** The library's types as the suite's JSON. */
final class Replies {
  private Replies() {}

  static Map<String, Object> error(TensorLeaseException error) {
    return Map.of(
        "reason", error.reason().name().replace("REASON_", ""),
        "outcome", error.outcome().name().replace("OUTCOME_", ""),
        "retryable", error.isRetryable(),
        "message", error.getMessage());
  }

  static Map<String, Object> description(ModelInfo model) {
    return Map.of(
        "inputs", model.getInputsList().stream().map(Replies::spec).toList(),
        "outputs", model.getOutputsList().stream().map(Replies::spec).toList(),
        "max_batch_size", model.getMaxBatchSize(),
        "decoupled", model.getDecoupled(),
        "stateful", model.getStateful());
  }

  static Map<String, Object> result(Result result) {
    Map<String, Object> outputs = new HashMap<>();
    result.outputs().forEach((name, tensor) -> outputs.put(name, tensor(tensor)));
    return Map.of(
        "outputs", outputs,
        "request_id", result.id(),
        "version", result.version(),
        "parameters", result.parameters());
  }

  private static Map<String, Object> spec(TensorSpec spec) {
    List<Long> shape = spec.getShapeList();
    return Map.of("name", spec.getName(), "datatype", name(spec.getDatatype()), "shape", shape);
  }

  private static Map<String, Object> tensor(Tensor tensor) {
    Map<String, Object> json =
        new HashMap<>(Map.of("datatype", name(tensor.datatype()), "shape", tensor.shape()));
    switch (tensor.datatype()) {
      case DATA_TYPE_INT32 -> json.put("values", tensor.toInts());
      case DATA_TYPE_INT64 -> json.put("values", tensor.toLongs());
      case DATA_TYPE_FP32 -> json.put("values", tensor.toFloats());
      case DATA_TYPE_BYTES -> json.put("strings", tensor.toStrings());
      default -> json.put("file", save(tensor.toBytes()));
    }
    return json;
  }

  private static String save(byte[] bytes) {
    try {
      return Files.write(Files.createTempFile(Path.of("."), "output-", ""), bytes).toString();
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }

  private static String name(DataType datatype) {
    return datatype.name().replace("DATA_TYPE_", "");
  }
}
