package tensorlease;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/**
 * Takes the writes to an input while an abandoned request may still read the lease.
 *
 * <p>A buffer cannot be revoked, so once this has given one out it stays in use until the lease is
 * closed. The caller may also hold a buffer of the lease, so each request uses whichever changed.
 */
final class PrivateCopy {
  private final ByteBuffer bytes;

  /** How much of the start was written since the last request. */
  private int written;

  /** The contents when the two were last equal. Null unless a buffer was given out. */
  private ByteBuffer agreed;

  PrivateCopy(long roomSize) {
    bytes = ByteBuffer.allocateDirect(Math.toIntExact(roomSize));
  }

  boolean isExposed() {
    return agreed != null;
  }

  void write(Content content) {
    content.copyTo(start(content.size()));
    written = Math.max(written, content.size());
  }

  ByteBuffer written() {
    return start(written);
  }

  /** Returns a buffer for the application. Unwritten bytes are copied from the lease. */
  ByteBuffer expose(ByteBuffer room, int size) {
    if (agreed == null) {
      agreed = ByteBuffer.allocate(room.capacity()).put(0, room, 0, room.capacity());
      bytes.put(written, room, written, room.capacity() - written);
    }
    return start(size);
  }

  /** Brings the room up to date, for an input that now takes {@code size} bytes. */
  void copyTo(ByteBuffer room, int size) {
    int length = isExposed() ? Math.max(written, size) : written;
    if (written > 0 || (isExposed() && !start(length).equals(agreed.slice(0, length)))) {
      room.put(0, bytes, 0, length);
    } else {
      bytes.put(0, room, 0, length);
    }
    if (isExposed()) {
      agreed.put(0, bytes, 0, length);
    }
    written = 0;
  }

  private ByteBuffer start(int size) {
    return bytes.slice(0, size).order(ByteOrder.LITTLE_ENDIAN);
  }
}
