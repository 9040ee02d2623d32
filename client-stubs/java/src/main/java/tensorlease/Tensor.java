package tensorlease;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.common.math.LongMath;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.BiConsumer;
import java.util.function.Consumer;
import java.util.function.IntFunction;
import tensorlease.v1.DataType;
import tensorlease.v1.Reason;

/**
 * An input or an output, row-major.
 *
 * <p>A shape includes the batch dimension, if the model batches. If no shape is given, the tensor
 * is a vector. A tensor does not copy its array or buffer, so do not change that during a call.
 */
public final class Tensor {
  private final DataType datatype;
  private final long[] shape;
  final Content content;

  Tensor(DataType datatype, long[] shape, Content content) {
    this.datatype = datatype;
    this.shape = shape;
    this.content = content;
  }

  /** An FP32 tensor. */
  public static Tensor of(float[] values, long... shape) {
    return ofArray(
        DataType.DATA_TYPE_FP32, values.length, shape, to -> to.asFloatBuffer().put(values));
  }

  /** An FP64 tensor. */
  public static Tensor of(double[] values, long... shape) {
    return ofArray(
        DataType.DATA_TYPE_FP64, values.length, shape, to -> to.asDoubleBuffer().put(values));
  }

  /** An INT32 tensor. */
  public static Tensor of(int[] values, long... shape) {
    return ofArray(
        DataType.DATA_TYPE_INT32, values.length, shape, to -> to.asIntBuffer().put(values));
  }

  /** An INT64 tensor. */
  public static Tensor of(long[] values, long... shape) {
    return ofArray(
        DataType.DATA_TYPE_INT64, values.length, shape, to -> to.asLongBuffer().put(values));
  }

  /** A tensor of any type, from a buffer's remaining bytes, which are little-endian. */
  public static Tensor of(DataType datatype, ByteBuffer bytes, long... shape) {
    int count = bytes.remaining() / Math.max(1, width(datatype));
    return new Tensor(datatype, shapeOr(count, shape), new Content.InBuffer(bytes));
  }

  /** A BYTES tensor of text, as UTF-8. */
  public static Tensor ofStrings(List<String> strings, long... shape) {
    return ofByteStrings(strings.stream().map(text -> text.getBytes(UTF_8)).toList(), shape);
  }

  /** A BYTES tensor. */
  public static Tensor ofByteStrings(List<byte[]> strings, long... shape) {
    long size = strings.stream().mapToLong(string -> Integer.BYTES + (long) string.length).sum();
    ByteBuffer bytes = ByteBuffer.allocate(checkSize(size)).order(ByteOrder.LITTLE_ENDIAN);
    strings.forEach(string -> bytes.putInt(string.length).put(string));
    return of(DataType.DATA_TYPE_BYTES, bytes.flip(), shapeOr(strings.size(), shape));
  }

  /** The type of its elements. */
  public DataType datatype() {
    return datatype;
  }

  /** Its dimensions. */
  public long[] shape() {
    return shape.clone();
  }

  /** A copy of an FP32 tensor's elements. */
  public float[] toFloats() {
    return toArray(DataType.DATA_TYPE_FP32, float[]::new, (in, to) -> in.asFloatBuffer().get(to));
  }

  /** A copy of an FP64 tensor's elements. */
  public double[] toDoubles() {
    return toArray(DataType.DATA_TYPE_FP64, double[]::new, (in, to) -> in.asDoubleBuffer().get(to));
  }

  /** A copy of an INT32 tensor's elements. */
  public int[] toInts() {
    return toArray(DataType.DATA_TYPE_INT32, int[]::new, (in, to) -> in.asIntBuffer().get(to));
  }

  /** A copy of an INT64 tensor's elements. */
  public long[] toLongs() {
    return toArray(DataType.DATA_TYPE_INT64, long[]::new, (in, to) -> in.asLongBuffer().get(to));
  }

  /** A copy of any tensor's bytes, as Triton has them. */
  public byte[] toBytes() {
    return content.read(in -> take(in, in.remaining()));
  }

  /** A BYTES tensor's elements, read as UTF-8. */
  public List<String> toStrings() {
    return toByteStrings().stream().map(string -> new String(string, UTF_8)).toList();
  }

  /** A copy of a BYTES tensor's elements. */
  public List<byte[]> toByteStrings() {
    require(DataType.DATA_TYPE_BYTES);
    return content.read(Tensor::split);
  }

  /**
   * Its bytes, read-only and little-endian, without a copy. For an output that lies in a lease,
   * {@link Lease#input} says what that costs.
   */
  public ByteBuffer buffer() {
    return content.share().asReadOnlyBuffer().order(ByteOrder.LITTLE_ENDIAN);
  }

  @Override
  public String toString() {
    return "Tensor(" + name(datatype) + " " + Arrays.toString(shape) + ")";
  }

  /** The daemon cannot check this of a tensor in a lease, whose slice may be larger than it. */
  void checkFillsShape(String name) {
    long needed = byteSize(name, datatype, shape);
    if (datatype != DataType.DATA_TYPE_BYTES && needed != content.size()) {
      String fault = "of shape %s needs %d bytes, but has %d";
      throw TensorLeaseException.mismatch(
          name, fault.formatted(Arrays.toString(shape), needed, content.size()));
    }
  }

  /** The bytes of a tensor of numbers. */
  static long byteSize(String name, DataType datatype, long[] shape) {
    long size = width(datatype);
    for (long dimension : shape) {
      if (dimension < 0) {
        String fault = "has a negative dimension: " + Arrays.toString(shape);
        throw TensorLeaseException.mismatch(name, fault);
      }
      size = LongMath.saturatedMultiply(size, dimension);
    }
    return size;
  }

  /** The bytes of one element, or 0 if they vary. */
  static int width(DataType datatype) {
    return switch (datatype) {
      case DATA_TYPE_BOOL, DATA_TYPE_UINT8, DATA_TYPE_INT8 -> 1;
      case DATA_TYPE_UINT16, DATA_TYPE_INT16, DATA_TYPE_FP16, DATA_TYPE_BF16 -> 2;
      case DATA_TYPE_UINT32, DATA_TYPE_INT32, DATA_TYPE_FP32 -> 4;
      case DATA_TYPE_UINT64, DATA_TYPE_INT64, DATA_TYPE_FP64 -> 8;
      default -> 0;
    };
  }

  static String name(DataType datatype) {
    return datatype.name().replace("DATA_TYPE_", "");
  }

  private static Tensor ofArray(
      DataType datatype, int count, long[] shape, Consumer<ByteBuffer> writer) {
    int size = checkSize((long) count * width(datatype));
    return new Tensor(datatype, shapeOr(count, shape), new Content.InArray(size, writer));
  }

  private static long[] shapeOr(int count, long[] shape) {
    return shape.length == 0 ? new long[] {count} : shape.clone();
  }

  private static int checkSize(long size) {
    if (size > Integer.MAX_VALUE) {
      throw new TensorLeaseException(
          Reason.REASON_LIMIT_EXCEEDED, "a tensor of " + size + " bytes is not under 2 GiB");
    }
    return (int) size;
  }

  private <A> A toArray(DataType wanted, IntFunction<A> allocate, BiConsumer<ByteBuffer, A> fill) {
    require(wanted);
    return content.read(
        in -> {
          A array = allocate.apply(in.remaining() / width(wanted));
          fill.accept(in, array);
          return array;
        });
  }

  private void require(DataType wanted) {
    if (datatype != wanted) {
      throw mismatch("is " + name(datatype) + ", not " + name(wanted));
    }
  }

  private static List<byte[]> split(ByteBuffer in) {
    List<byte[]> strings = new ArrayList<>();
    while (in.hasRemaining()) {
      int length = in.remaining() < Integer.BYTES ? -1 : in.getInt();
      if (length < 0 || length > in.remaining()) {
        throw mismatch("ends within a string");
      }
      strings.add(take(in, length));
    }
    return strings;
  }

  private static byte[] take(ByteBuffer in, int length) {
    byte[] bytes = new byte[length];
    in.get(bytes);
    return bytes;
  }

  private static TensorLeaseException mismatch(String fault) {
    return new TensorLeaseException(Reason.REASON_TENSOR_MISMATCH, "the tensor " + fault);
  }
}
