import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import tensorlease.Options;

/** Holds requests inside a model, as tests/support/gate.py does. It starts closed. */
final class Gate implements AutoCloseable {
  private final Path folder = Files.createTempDirectory(Path.of(System.getenv("GATE")), "own");

  Gate() throws IOException {
    Files.createFile(folder.resolve("arrivals"));
    Files.createFile(folder.resolve("closed"));
  }

  Options options() {
    return Options.defaults().parameter("gate", folder.toString());
  }

  void waitForArrival() throws Exception {
    WithClient.waitUntil(() -> Files.size(folder.resolve("arrivals")) > 0);
  }

  void open() throws IOException {
    Files.deleteIfExists(folder.resolve("closed"));
  }

  @Override
  public void close() throws IOException {
    open();
  }
}
