package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getReadyMethod;

import io.grpc.Channel;
import io.grpc.MethodDescriptor;
import java.nio.file.Path;
import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;
import java.util.function.Supplier;
import tensorlease.v1.ReadyRequest;
import tensorlease.v1.ReadyResponse;

/**
 * A session with the daemon. It is thread-safe, and survives restarts: see {@link tensorlease}.
 *
 * <p>It caches up to 512 MiB of closed host leases for 10 seconds, so that the next lease of a
 * similar size needs no call. The cache is emptied when the daemon runs short of memory.
 */
public final class Client implements AutoCloseable {
  private static final Duration RECONNECT_WAIT = Duration.ofSeconds(10);

  /** Null unless the application gave one. */
  final Executor executor;

  final SessionKeeper keeper;

  private Client(SessionKeeper keeper, Executor executor) {
    this.keeper = keeper;
    this.executor = executor;
  }

  /** Connects to {@code $TENSORLEASE_SOCKET}, or else to where the daemon listens by default. */
  public static Client connect() {
    return builder().connect();
  }

  /** Returns a builder, to connect with other settings. */
  public static Builder builder() {
    return new Builder();
  }

  /** A model that Triton has loaded, in the version that Triton picks. */
  public Model model(String name) {
    return model(name, "");
  }

  /** One version of a model. */
  public Model model(String name, String version) {
    Model model = new Model(this, name, version);
    model.describe();
    return model;
  }

  /** Waits for a model, or with "" for Triton, to be ready. Otherwise it throws the cause. */
  public void waitUntilReady(String model, Duration wait) {
    waitUntilReady(model, Deadline.after(wait));
  }

  private void waitUntilReady(String model, Deadline wait) {
    var request = ReadyRequest.newBuilder().setModel(model);
    // The daemon takes 0 to mean no wait, so ask for the longest possible one.
    Supplier<ReadyRequest> timed =
        () -> request.setWaitUs(Deadline.micros(Duration.ofNanos(wait.nanosLeft()))).build();
    ReadyResponse response = ask(getReadyMethod(), timed, wait.plus(SessionKeeper.TIME_TO_ANSWER));
    if (!response.getReady()) {
      throw new TensorLeaseException(response.getObstacle());
    }
  }

  /** This session's number in {@code tensorlease status}. */
  public long sessionId() {
    return session().id;
  }

  /** The connection, for the generated stubs and calls such as {@code ListModels}. */
  public Channel channel() {
    return session().connection.channel();
  }

  /** Ends the session, and releases everything except GPU leases that are still open. */
  @Override
  public void close() {
    keeper.close();
  }

  Session session() {
    return keeper.session();
  }

  /** Makes a call that does not depend on a particular session. */
  <Q, R> R ask(MethodDescriptor<Q, R> method, Supplier<Q> request, Deadline deadline) {
    return inAnySession(session -> session.call(method, request, deadline));
  }

  /** Waits for something, and then until a daemon has a session of ours. Closing ends the wait. */
  void await(String what, Future<?> future, Deadline deadline) {
    inAnySession(
        session -> {
          session.await(what, future, deadline);
          session.reach(deadline);
          return null;
        });
  }

  /** Runs {@code work} on a thread, but takes that only once {@link #await} would not block. */
  void whenDoneOrHindered(CompletableFuture<?> future, Runnable work) {
    CompletableFuture<Void> isDue = new CompletableFuture<>();
    Runnable glance =
        () -> {
          if (session().obstacle() != null) {
            isDue.complete(null);
          }
        };
    Future<?> glances =
        Threads.TIMER.scheduleWithFixedDelay(glance, 0, Session.GLANCE_NANOS, TimeUnit.NANOSECONDS);
    future.whenComplete((result, failure) -> isDue.complete(null));
    isDue.thenRun(() -> glances.cancel(false));
    isDue.thenRunAsync(work, Threads.BACKGROUND);
  }

  private <T> T inAnySession(Function<Session, T> use) {
    while (true) {
      Session session = session();
      try {
        return use.apply(session);
      } catch (TensorLeaseException e) {
        if (session == session()) {
          throw e;
        }
      }
    }
  }

  /** How to connect. */
  public static final class Builder {
    private String socket = System.getenv("TENSORLEASE_SOCKET");
    private String name = programName();
    private Duration wait;
    private Duration reconnectWait = RECONNECT_WAIT;
    private Executor executor;

    private Builder() {}

    /** The daemon's socket, in place of {@code $TENSORLEASE_SOCKET}. */
    public Builder socket(Path path) {
      socket = path.toString();
      return this;
    }

    /** The name that {@code tensorlease status} shows. By default it is the program's. */
    public Builder name(String name) {
      this.name = name;
      return this;
    }

    /** Waits this long for the daemon and for Triton. By default only the daemon must be up. */
    public Builder waitUpTo(Duration wait) {
      this.wait = wait;
      return this;
    }

    /** How long a call waits for the next daemon, if this one goes. By default it is 10 seconds. */
    public Builder reconnectWait(Duration wait) {
      reconnectWait = wait;
      return this;
    }

    /**
     * Sets the executor for {@link Model#inferAsync}. Each request then occupies a thread until it
     * is done, which limits how many run at once. By default there is no limit, and no thread
     * waits.
     *
     * <p>Requests on leases and sequences never use it, since they can wait for each other.
     */
    public Builder executor(Executor executor) {
      this.executor = executor;
      return this;
    }

    /** Opens the session. */
    public Client connect() {
      String given = socket == null || socket.isEmpty() ? DefaultSocket.find() : socket;
      Path path = Path.of(given.replaceFirst("^unix:", "")).toAbsolutePath();
      Deadline deadline = wait == null ? null : Deadline.after(wait);
      Client client =
          new Client(
              new SessionKeeper(Connection.at(path, reconnectWait), name, deadline), executor);
      try {
        if (wait != null) {
          client.waitUntilReady("", deadline);
        }
        return client;
      } catch (TensorLeaseException e) {
        client.close();
        throw e;
      }
    }

    /** The main class or jar, without its arguments. */
    private static String programName() {
      String program = System.getProperty("sun.java.command", "java").split(" ")[0];
      return program.substring(program.lastIndexOf('/') + 1);
    }
  }
}
