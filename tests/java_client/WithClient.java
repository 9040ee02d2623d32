import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.time.Duration;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import org.junit.After;
import org.junit.Rule;
import org.junit.function.ThrowingRunnable;
import org.junit.rules.Timeout;
import tensorlease.Client;
import tensorlease.Layout;
import tensorlease.Lease;
import tensorlease.Model;
import tensorlease.Options;
import tensorlease.Tensor;
import tensorlease.TensorLeaseException;
import tensorlease.v1.GetStatusRequest;
import tensorlease.v1.GetStatusResponse;
import tensorlease.v1.Reason;
import tensorlease.v1.SessionStatus;
import tensorlease.v1.TensorLeaseServiceGrpc;

/** What the tests share. Each has a session of its own with the daemon in the environment. */
public abstract class WithClient {
  static final Map<String, Tensor> ONE = Map.of("INPUT0", Tensor.of(new int[] {1}));
  static final Options PLAIN = Options.defaults();
  static final Options HASTY = PLAIN.timeout(Duration.ofMillis(50));

  /** Its connection is apart from the one that a test may fill. */
  private static final Client OBSERVER = Client.connect();

  @Rule public final Timeout timeout = Timeout.seconds(60);

  final Client client = Client.connect();
  final Model echo = client.model("identity_int32");

  /** Ends the test's session. */
  @After
  public void closeClient() {
    client.close();
  }

  static Layout layout(int count) {
    return Layout.defaults().shape("INPUT0", count).shape("OUTPUT0", count);
  }

  Lease lease(int count) {
    return echo.lease(layout(count));
  }

  static GetStatusResponse status() {
    return TensorLeaseServiceGrpc.newBlockingStub(OBSERVER.channel())
        .getStatus(GetStatusRequest.getDefaultInstance());
  }

  SessionStatus session() {
    return status().getSessionsList().stream()
        .filter(each -> each.getId() == client.sessionId())
        .findFirst()
        .orElseThrow();
  }

  /** Leaves a request of the lease inside the model, with no caller. */
  static Gate abandon(Lease lease) throws Exception {
    Gate gate = new Gate();
    var running = lease.inferAsync(gate.options());
    gate.waitForArrival();
    running.cancel(true);
    return gate;
  }

  static TensorLeaseException assertRefused(String words, ThrowingRunnable use) {
    TensorLeaseException error = assertThrows(TensorLeaseException.class, use);
    assertTrue(error.getMessage(), error.getMessage().contains(words));
    return error;
  }

  static void assertFails(Reason reason, ThrowingRunnable use) {
    assertEquals(reason, assertRefused("", use).reason());
  }

  static void assertFails(Reason reason, CompletableFuture<?> call) {
    Throwable cause = assertThrows(ExecutionException.class, call::get).getCause();
    assertEquals(reason, ((TensorLeaseException) cause).reason());
  }

  static void waitUntil(Callable<Boolean> condition) throws Exception {
    while (!condition.call()) {
      Thread.sleep(20);
    }
  }
}
