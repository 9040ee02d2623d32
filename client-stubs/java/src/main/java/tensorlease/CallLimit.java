package tensorlease;

import tensorlease.Turns.Turn;
import tensorlease.v1.EndSequenceRequest;
import tensorlease.v1.InferRequest;
import tensorlease.v1.InferStreamRequest;
import tensorlease.v1.LeaseRequest;
import tensorlease.v1.ReadyRequest;
import tensorlease.v1.ReleaseRequest;
import tensorlease.v1.SettleRequest;

/**
 * Divides the client's limit of 4,096 open calls among the kinds of call.
 *
 * <p>gRPC would put further calls in one queue, where a call could be stuck behind the calls that
 * depend on it. So each kind of call that depends on another kind has its own share.
 */
final class CallLimit {
  static final int MOST_OPEN_SETTLES = 256;
  private static final int MOST_OPEN_REQUESTS = 3072;

  private final Turns ordinary = new Turns(MOST_OPEN_REQUESTS);
  private final Turns sequenceStarts = new Turns(384);
  private final Turns settles = new Turns(MOST_OPEN_SETTLES);
  private final Turns longWaits = new Turns(128);
  private final Turns leases = new Turns(64);
  private final Turns slowEnds = new Turns(128);

  /** The daemon answers these at once, so they need no limit of their own. */
  private final Turns quickEnds = new Turns(Integer.MAX_VALUE);

  /** Joins the queue for a request's kind. */
  Turn join(Object request) {
    return shareOf(request).join();
  }

  private Turns shareOf(Object request) {
    if (request instanceof InferRequest infer) {
      return infer.getSequenceStart() ? sequenceStarts : ordinary;
    } else if (request instanceof InferStreamRequest stream) {
      return shareOf(stream.getRequest());
    } else if (request instanceof LeaseRequest lease) {
      return lease.getWaitUs() > 0 ? longWaits : leases;
    } else if (request instanceof ReadyRequest) {
      return longWaits;
    } else if (request instanceof SettleRequest) {
      return settles;
    } else if (request instanceof EndSequenceRequest end) {
      return end.getTimeoutUs() > 0 ? quickEnds : slowEnds;
    }
    return request instanceof ReleaseRequest ? quickEnds : ordinary;
  }
}
