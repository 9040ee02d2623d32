package tensorlease;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import tensorlease.Turns.Turn;
import tensorlease.v1.EndSequenceRequest;
import tensorlease.v1.InferRequest;
import tensorlease.v1.InferStreamRequest;
import tensorlease.v1.LeaseRequest;
import tensorlease.v1.ReadyRequest;
import tensorlease.v1.ReleaseRequest;
import tensorlease.v1.SettleRequest;

/**
 * Keeps below the 256 MiB that a connection's open calls may hold in the daemon, and their number
 * below 32,768.
 *
 * <p>Further calls would wait in one queue, where a call could be stuck behind the calls that
 * depend on it. So each kind of call that depends on another kind has its own share. So does each
 * model, in case one hangs.
 */
final class CallLimit {
  static final int MOST_OPEN_SETTLES = 256;
  private static final int MOST_OPEN_REQUESTS = 3072;

  /** A request takes another place for each, of its inline inputs. */
  private static final int PLACE_BYTES = 32 << 10;

  private final Map<String, Turns> requests = new ConcurrentHashMap<>();
  private final Map<String, Turns> sequenceStarts = new ConcurrentHashMap<>();
  private final Turns ordinary = new Turns(MOST_OPEN_REQUESTS);
  private final Turns settles = new Turns(MOST_OPEN_SETTLES);
  private final Turns longWaits = new Turns(128);
  private final Turns leases = new Turns(MOST_OPEN_REQUESTS);
  private final Turns slowEnds = new Turns(128);

  /** The daemon answers these at once, so they need no limit of their own. */
  private final Turns quickEnds = new Turns(Integer.MAX_VALUE);

  /** Joins the queue for a request's kind. */
  Turn join(Object request) {
    if (request instanceof InferStreamRequest stream) {
      return join(stream.getRequest());
    } else if (request instanceof InferRequest infer) {
      Map<String, Turns> byModel = infer.getSequenceStart() ? sequenceStarts : requests;
      Turns share =
          byModel.computeIfAbsent(infer.getModel(), model -> new Turns(MOST_OPEN_REQUESTS));
      return share.join(Math.min(1 + infer.getSerializedSize() / PLACE_BYTES, MOST_OPEN_REQUESTS));
    }
    return shareOf(request).join();
  }

  private Turns shareOf(Object request) {
    if (request instanceof LeaseRequest lease) {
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
