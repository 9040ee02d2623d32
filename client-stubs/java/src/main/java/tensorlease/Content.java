package tensorlease;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.function.Consumer;
import java.util.function.Function;

/** A tensor's bytes, wherever they are. */
interface Content {
  int size();

  /** Lends the bytes to code of this library, which must not keep the buffer. */
  <T> T read(Function<ByteBuffer, T> reader);

  default void copyTo(ByteBuffer target) {
    read(target::put);
  }

  /** A buffer that the application may keep. */
  default ByteBuffer share() {
    return read(Function.identity());
  }

  /** Bytes in a buffer, from its position to its limit. */
  record InBuffer(ByteBuffer buffer) implements Content {
    public InBuffer {
      buffer = buffer.slice();
    }

    @Override
    public int size() {
      return buffer.remaining();
    }

    @Override
    public <T> T read(Function<ByteBuffer, T> reader) {
      return reader.apply(buffer.slice().order(ByteOrder.LITTLE_ENDIAN));
    }
  }

  /** An array of numbers, which {@code writer} copies straight to where it is needed. */
  record InArray(int size, Consumer<ByteBuffer> writer) implements Content {
    @Override
    public <T> T read(Function<ByteBuffer, T> reader) {
      ByteBuffer bytes = ByteBuffer.allocate(size).order(ByteOrder.LITTLE_ENDIAN);
      writer.accept(bytes);
      return reader.apply(bytes);
    }

    @Override
    public void copyTo(ByteBuffer target) {
      writer.accept(target);
    }
  }
}
