package tensorlease;

import static tensorlease.v1.TensorLeaseServiceGrpc.getInferMethod;

import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import java.util.function.Supplier;
import tensorlease.v1.InferRequest;
import tensorlease.v1.InferResponse;
import tensorlease.v1.LeaseInfo;
import tensorlease.v1.Slice;

/** A request from its sending until it has settled. For all that time it holds its memory. */
final class Flight {
  final Session session;
  final Deadline deadline;
  final CompletableFuture<Void> settled = new CompletableFuture<>();

  private final InferRequest.Builder request;
  private final Region region;

  /** {@code region} is null if every tensor travels inline. */
  Flight(Session session, InferRequest.Builder request, Region region, Deadline deadline) {
    this.session = session;
    this.deadline = deadline;
    this.request = request.setSession(session.token).setNumber(session.nextNumber());
    this.region = region;
    if (region != null) {
      settled.thenRun(region.hold()::letGo);
    }
  }

  InferRequest message() {
    return request.setTimeoutUs(deadline.micros()).build();
  }

  /** Sends the request, and again only if a daemon that was going did not run it. */
  <T> T send(Supplier<T> attempt) {
    return session.persist(attempt, TensorLeaseException::isNotRun, deadline);
  }

  /** Runs the request. {@code find} gives the outputs that lie in its own region. */
  Result infer(Function<Slice, Content> find) {
    InferResponse response;
    try {
      response =
          send(() -> session.start(getInferMethod(), this::message, deadline).only(deadline));
    } catch (TensorLeaseException e) {
      throw fail(e);
    }
    Map<Long, Region> extra = new HashMap<>();
    try {
      for (LeaseInfo info : response.getLeasesList()) {
        extra.put(info.getId(), Region.adopt(session, info, false));
      }
      Result result =
          Result.of(
              response,
              slice -> {
                Region own = extra.get(slice.getLeaseId());
                return own == null
                    ? find.apply(slice)
                    : new Content.InBuffer(own.copy(slice, deadline));
              });
      settled.complete(null);
      return result;
    } catch (TensorLeaseException e) {
      throw fail(e.afterSending());
    } catch (RuntimeException | Error e) {
      abandon();
      throw e;
    } finally {
      extra.values().forEach(Region::letGo);
    }
  }

  /** Sees to the settling of a request that failed, and returns what to throw. */
  TensorLeaseException fail(TensorLeaseException error) {
    TensorLeaseException explained = region == null ? error : region.explain(error);
    if (error.isSettled()) {
      settled.complete(null);
    } else {
      abandon();
    }
    explained.requestNumber = request.getNumber();
    return explained;
  }

  void abandon() {
    session.settle(request.getNumber()).thenRun(() -> settled.complete(null));
  }
}
