import static java.util.Objects.requireNonNullElse;

import com.google.gson.JsonPrimitive;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import tensorlease.Layout;
import tensorlease.Options;
import tensorlease.Tensor;
import tensorlease.v1.DataType;
import tensorlease.v1.MemoryKind;

/** A line from the suite. What it leaves out is null. */
record Command(
    long id,
    String op,
    String on,
    String as,
    String socket,
    String name,
    String version,
    Long waitMs,
    Long timeoutMs,
    JsonPrimitive sequenceId,
    boolean shared,
    Boolean start,
    String lease,
    long target,
    int size,
    Integer times,
    boolean end,
    boolean split,
    String memory,
    Map<String, long[]> shapes,
    Map<String, Long> byteSizes,
    Map<String, Input> inputs,
    Wishes options) {

  record Input(String datatype, long[] shape, double[] values, List<String> strings, String file) {
    Tensor toTensor() {
      return switch (datatype) {
        case "INT32" -> Tensor.of(Arrays.stream(values).mapToInt(it -> (int) it).toArray(), shape);
        case "INT64" -> Tensor.of(Arrays.stream(values).mapToLong(Math::round).toArray(), shape);
        case "FP32" -> Tensor.of(floats(), shape);
        case "BYTES" -> Tensor.ofStrings(strings, shape);
        default -> Tensor.of(DataType.valueOf("DATA_TYPE_" + datatype), bytes(), shape);
      };
    }

    private float[] floats() {
      float[] floats = new float[values.length];
      for (int index = 0; index < values.length; index++) {
        floats[index] = (float) values[index];
      }
      return floats;
    }

    private ByteBuffer bytes() {
      try {
        return ByteBuffer.wrap(Files.readAllBytes(Path.of(file)));
      } catch (IOException e) {
        throw new UncheckedIOException(e);
      }
    }
  }

  record Wishes(
      Long timeoutMs,
      Long queueTimeoutMs,
      String requestId,
      long priority,
      String traceparent,
      List<String> outputs,
      Map<String, Integer> classification,
      boolean split,
      Map<String, String> headers,
      Map<String, JsonPrimitive> parameters) {

    Options toOptions() {
      Options options =
          Options.defaults()
              .id(requireNonNullElse(requestId, ""))
              .priority(priority)
              .headers(orEmpty(headers))
              .trace(requireNonNullElse(traceparent, ""), "");
      if (timeoutMs != null) {
        options = options.timeout(Duration.ofMillis(timeoutMs));
      }
      if (queueTimeoutMs != null) {
        options = options.queueTimeout(Duration.ofMillis(queueTimeoutMs));
      }
      for (var classes : orEmpty(classification).entrySet()) {
        options = options.classes(classes.getKey(), classes.getValue());
      }
      for (String output : requireNonNullElse(outputs, List.<String>of())) {
        options = options.output(output);
      }
      for (var parameter : orEmpty(parameters).entrySet()) {
        options = withParameter(options, parameter.getKey(), parameter.getValue());
      }
      return split ? options.split() : options;
    }

    private static Options withParameter(Options options, String name, JsonPrimitive value) {
      if (value.isBoolean()) {
        return options.parameter(name, value.getAsBoolean());
      }
      if (value.isString()) {
        return options.parameter(name, value.getAsString());
      }
      return value.getAsString().matches("-?\\d+")
          ? options.parameter(name, value.getAsLong())
          : options.parameter(name, value.getAsDouble());
    }
  }

  String versionOrAny() {
    return requireNonNullElse(version, "");
  }

  Map<String, Tensor> tensors() {
    Map<String, Tensor> tensors = new LinkedHashMap<>();
    inputs.forEach((name, input) -> tensors.put(name, input.toTensor()));
    return tensors;
  }

  Options toOptions() {
    Options given = options == null ? Options.defaults() : options.toOptions();
    return end ? given.lastStep() : given;
  }

  Layout toLayout() {
    Layout layout = split ? Layout.defaults().split() : Layout.defaults();
    for (var shape : orEmpty(shapes).entrySet()) {
      layout = layout.shape(shape.getKey(), shape.getValue());
    }
    for (var byteSize : orEmpty(byteSizes).entrySet()) {
      layout = layout.byteSize(byteSize.getKey(), byteSize.getValue());
    }
    if (waitMs != null) {
      layout = layout.waitForRoom(Duration.ofMillis(waitMs));
    }
    return "cuda".equals(memory) ? layout.memory(MemoryKind.MEMORY_KIND_CUDA) : layout;
  }

  private static <V> Map<String, V> orEmpty(Map<String, V> map) {
    return requireNonNullElse(map, Map.of());
  }
}
