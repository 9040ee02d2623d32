package tensorlease;

import com.google.common.primitives.Longs;
import java.time.Duration;
import java.util.function.Consumer;
import tensorlease.v1.LayoutSpec;
import tensorlease.v1.MemoryKind;
import tensorlease.v1.TensorBound;

/** The largest request that a lease must hold. It is immutable: each method returns a copy. */
public final class Layout {
  final LayoutSpec spec;
  final long waitMicros;

  private Layout(LayoutSpec spec, long waitMicros) {
    this.spec = spec;
    this.waitMicros = waitMicros;
  }

  /** The model's own shapes and all its outputs, in host memory. */
  public static Layout defaults() {
    return new Layout(LayoutSpec.getDefaultInstance(), 0);
  }

  /**
   * Sets the largest shape of a tensor that has variable dimensions. Naming an optional input
   * includes it. An output of variable size is copied unless it has such a bound.
   */
  public Layout shape(String name, long... shape) {
    return with(spec -> bound(spec, name).clearShape().addAllShape(Longs.asList(shape)));
  }

  /** Sets the room in bytes for an output, or for strings. Each string takes its length plus 4. */
  public Layout byteSize(String name, long byteSize) {
    return with(spec -> bound(spec, name).setByteSize(byteSize));
  }

  /** Includes this output. If any outputs are named, the others are left out. */
  public Layout output(String name) {
    return with(spec -> spec.addOutputs(name));
  }

  /**
   * Allows more rows than the model's {@code max_batch_size}, or none, and {@linkplain
   * Options#split splits} every request.
   */
  public Layout split() {
    return with(spec -> spec.setSplit(true));
  }

  /** Host memory, GPU memory, or {@code AUTO}: GPU memory if it can be shared. */
  public Layout memory(MemoryKind memory) {
    return with(spec -> spec.getPlacementBuilder().setMemory(memory));
  }

  /** The GPU's UUID, as nvidia-smi prints it. By default it is the daemon's first. */
  public Layout device(String uuid) {
    return with(spec -> spec.getPlacementBuilder().setDevice(uuid));
  }

  /** If memory is short, waits this long for some to be freed. */
  public Layout waitForRoom(Duration wait) {
    return new Layout(spec, Deadline.micros(wait));
  }

  private Layout with(Consumer<LayoutSpec.Builder> change) {
    LayoutSpec.Builder changed = spec.toBuilder();
    change.accept(changed);
    return new Layout(changed.build(), waitMicros);
  }

  private static TensorBound.Builder bound(LayoutSpec.Builder spec, String name) {
    return spec.getTensorsBuilderList().stream()
        .filter(bound -> bound.getName().equals(name))
        .findFirst()
        .orElseGet(() -> spec.addTensorsBuilder().setName(name));
  }
}
