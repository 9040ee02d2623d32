import { type Deadline, Notifier } from "./deadline.js";
import { methods, type pb } from "./wire.js";

const MOST_OPEN_REQUESTS = 3072;
export const MOST_OPEN_SETTLES = 256;

/** A limit on open calls. Callers beyond it wait, first come, first served. */
export class Share {
  #free: number;
  readonly #waiters = new Set<Notifier>();

  constructor(count: number) {
    this.#free = count;
  }

  /** Returns a promise only if the caller must wait. */
  enter(deadline: Deadline): Promise<void> | undefined {
    if (this.#free === 0) {
      return this.#wait(deadline);
    }
    this.#free--;
    return undefined;
  }

  leave(): void {
    const [first] = this.#waiters;
    if (first) {
      this.#waiters.delete(first);
      first.notify();
    } else {
      this.#free++;
    }
  }

  async #wait(deadline: Deadline): Promise<void> {
    const notifier = new Notifier();
    this.#waiters.add(notifier);
    try {
      while (this.#waiters.has(notifier)) {
        await deadline.sleep([notifier]);
      }
      deadline.check();
    } catch (error) {
      if (!this.#waiters.delete(notifier)) {
        this.leave();
      }
      throw error;
    }
  }
}

/**
 * Divides the client's limit of 4,096 open calls among the kinds of call.
 *
 * gRPC would put further calls in one queue, where a call could be stuck behind the calls that
 * depend on it. So each kind of call that depends on another kind has its own share.
 */
export class CallLimit {
  readonly #ordinary = new Share(MOST_OPEN_REQUESTS);
  readonly #sequenceStarts = new Share(384);
  readonly #settles = new Share(MOST_OPEN_SETTLES);
  readonly #longWaits = new Share(128);
  readonly #slowEnds = new Share(128);
  readonly #leases = new Share(64);
  /** The daemon answers these at once, so they need no limit of their own. */
  readonly #quickEnds = new Share(Infinity);

  ofRequest(request: pb.InferRequest): Share {
    return request.sequenceStart ? this.#sequenceStarts : this.#ordinary;
  }

  /** For any call but inference. */
  of(method: unknown, request: unknown): Share {
    switch (method) {
      case methods.lease:
        return (request as pb.LeaseRequest).waitUs > 0n ? this.#longWaits : this.#leases;
      case methods.ready:
        return (request as pb.ReadyRequest).waitUs > 0n ? this.#longWaits : this.#ordinary;
      case methods.settle:
        return this.#settles;
      case methods.endSequence:
        return (request as pb.EndSequenceRequest).timeoutUs > 0n ? this.#quickEnds : this.#slowEnds;
      case methods.release:
        return this.#quickEnds;
      default:
        return this.#ordinary;
    }
  }
}
