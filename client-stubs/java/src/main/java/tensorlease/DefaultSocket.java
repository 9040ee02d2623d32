package tensorlease;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.util.Optional;
import java.util.stream.Stream;

/** Where the daemon is if nobody says. It and every client follow the rule in protocol.md. */
final class DefaultSocket {
  private DefaultSocket() {}

  static String find() {
    // Java has no geteuid.
    return owner("/proc/self")
        .filter(uid -> uid != 0 && !Files.exists(Path.of("/run/tensorlease")))
        .flatMap(DefaultSocket::folderOf)
        .map(folder -> folder + "/.tensorlease/tensorlease.sock")
        .orElse("/run/tensorlease/tensorlease.sock");
  }

  private static Optional<String> folderOf(int uid) {
    String usual = "/run/user/" + Integer.toUnsignedString(uid);
    return Stream.of(System.getenv("XDG_RUNTIME_DIR"), usual, System.getenv("HOME"))
        .filter(folder -> folder != null && !folder.isEmpty())
        .filter(folder -> owner(folder).equals(Optional.of(uid)))
        .findFirst();
  }

  private static Optional<Integer> owner(String path) {
    try {
      return Optional.of((Integer) Files.getAttribute(Path.of(path), "unix:uid"));
    } catch (IOException | InvalidPathException e) {
      return Optional.empty();
    }
  }
}
