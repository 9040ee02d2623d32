package tensorlease;

import com.google.protobuf.InvalidProtocolBufferException;
import io.grpc.ClientCall;
import io.grpc.Metadata;
import io.grpc.Status;
import java.io.FileNotFoundException;
import java.net.ConnectException;
import java.nio.file.Path;
import java.util.Optional;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import tensorlease.v1.Error;
import tensorlease.v1.Reason;

/** One gRPC call, whose responses one thread at a time waits for. */
final class Call<R> extends ClientCall.Listener<R> {
  private static final Metadata.Key<byte[]> ERROR =
      Metadata.Key.of("tensorlease-error-bin", Metadata.BINARY_BYTE_MARSHALLER);

  /** How many responses of a stream may wait for their reader. */
  private static final int WINDOW = 32;

  /** Done when the call is over, on gRPC's own thread. */
  final CompletableFuture<Void> closed = new CompletableFuture<>();

  /** Done at the first response or the end, with the error if that came first. */
  final CompletableFuture<TensorLeaseException> begun = new CompletableFuture<>();

  private final ClientCall<?, R> call;
  private final Path socket;
  private final Queue<R> responses = new ConcurrentLinkedQueue<>();
  private final Semaphore arrivals = new Semaphore(0);
  private volatile TensorLeaseException failure;

  private Call(ClientCall<?, R> call, Path socket) {
    this.call = call;
    this.socket = socket;
  }

  static <Q, R> Call<R> start(ClientCall<Q, R> call, Q request, Path socket) {
    Call<R> started = new Call<>(call, socket);
    call.start(started, new Metadata());
    call.request(WINDOW);
    call.sendMessage(request);
    call.halfClose();
    return started;
  }

  /** The next response, or nothing after the last. A call that is given up on is cancelled. */
  Optional<R> next(Deadline deadline) {
    try {
      deadline
          .withGrace()
          .await(
              () -> "the daemon at " + socket,
              left -> arrivals.tryAcquire(left, TimeUnit.NANOSECONDS));
    } catch (TensorLeaseException e) {
      cancel();
      throw e.afterSending();
    }
    R response = responses.poll();
    if (response != null) {
      call.request(1);
      return Optional.of(response);
    }
    arrivals.release();
    if (failure != null) {
      throw deadline.quoteIn(failure.again());
    }
    return Optional.empty();
  }

  /** The one response of a unary call. */
  R only(Deadline deadline) {
    return next(deadline).orElseThrow(() -> wentAway(socket, "it gave no answer"));
  }

  synchronized void cancel() {
    call.cancel("abandoned", null);
  }

  @Override
  public void onMessage(R response) {
    responses.add(response);
    arrivals.release();
    begun.complete(null);
  }

  @Override
  public void onClose(Status status, Metadata trailers) {
    if (!status.isOk()) {
      failure = stated(trailers).orElseGet(() -> explain(status));
    }
    arrivals.release();
    closed.complete(null);
    begun.complete(failure);
  }

  private static TensorLeaseException wentAway(Path socket, String detail) {
    String message = "the tensorlease daemon at " + socket + " went away: " + detail;
    return new TensorLeaseException(Reason.REASON_DAEMON_UNAVAILABLE, message).afterSending();
  }

  private static Optional<TensorLeaseException> stated(Metadata trailers) {
    byte[] error = trailers.get(ERROR);
    try {
      return error == null
          ? Optional.empty()
          : Optional.of(new TensorLeaseException(Error.parseFrom(error)));
    } catch (InvalidProtocolBufferException e) {
      return Optional.empty();
    }
  }

  private TensorLeaseException explain(Status status) {
    Throwable cause = status.getCause();
    if (cause instanceof ConnectException || cause instanceof FileNotFoundException) {
      String why = cause instanceof ConnectException ? cause.getMessage() : "there is no such file";
      return new TensorLeaseException(
          Reason.REASON_DAEMON_UNAVAILABLE,
          "cannot reach the tensorlease daemon at %s: %s. ".formatted(socket, why)
              + "Start it, or name its socket in TENSORLEASE_SOCKET.");
    }
    String detail = status.getDescription() + (cause == null ? "" : ": " + cause.getMessage());
    return switch (status.getCode()) {
      case UNIMPLEMENTED -> new TensorLeaseException(Reason.REASON_METHOD_UNKNOWN, detail);
      case RESOURCE_EXHAUSTED ->
          new TensorLeaseException(Reason.REASON_LIMIT_EXCEEDED, detail).afterSending();
      default -> wentAway(socket, detail);
    };
  }
}
