import { type Deadline, Notifier } from "./deadline.js";
import { methods, type pb } from "./wire.js";

const MOST_OPEN_REQUESTS = 3072;
const PLACE_BYTES = 32 << 10;
export const MOST_OPEN_SETTLES = 256;

/** A limit on open calls. Callers beyond it wait, first come, first served. */
export class Share {
  #free: number;
  readonly #waiters = new Map<Notifier, number>();

  constructor(count: number) {
    this.#free = count;
  }

  /** Returns a promise only if the caller must wait. */
  enter(deadline: Deadline, places = 1): Promise<void> | undefined {
    if (this.#free < places || this.#waiters.size > 0) {
      return this.#wait(deadline, places);
    }
    this.#free -= places;
    return undefined;
  }

  leave(places = 1): void {
    this.#free += places;
    for (const [first, wanted] of this.#waiters) {
      if (wanted > this.#free) {
        return;
      }
      this.#free -= wanted;
      this.#waiters.delete(first);
      first.notify();
    }
  }

  async #wait(deadline: Deadline, places: number): Promise<void> {
    const notifier = new Notifier();
    this.#waiters.set(notifier, places);
    try {
      while (this.#waiters.has(notifier)) {
        await deadline.sleep([notifier]);
      }
      deadline.check();
    } catch (error) {
      this.leave(this.#waiters.delete(notifier) ? 0 : places);
      throw error;
    }
  }
}

/** A request with large inline inputs takes several places. */
export function placesOf({ inputs }: pb.InferRequest): number {
  const bytes = inputs.reduce((total, { data }) => total + (data?.length ?? 0), 0);
  return Math.min(1 + Math.floor(bytes / PLACE_BYTES), MOST_OPEN_REQUESTS);
}

/**
 * Keeps below the 256 MiB that a connection's open calls may hold in the daemon, and their number
 * below 32,768.
 *
 * Further calls would wait in one queue, where a call could be stuck behind the calls that depend on
 * it. So each kind of call that depends on another kind has its own share. So does each model, in
 * case one hangs.
 */
export class CallLimit {
  readonly #requests = new Map<string, Share>();
  readonly #sequenceStarts = new Map<string, Share>();
  readonly #ordinary = new Share(MOST_OPEN_REQUESTS);
  readonly #settles = new Share(MOST_OPEN_SETTLES);
  readonly #longWaits = new Share(128);
  readonly #slowEnds = new Share(128);
  readonly #leases = new Share(MOST_OPEN_REQUESTS);
  /** The daemon answers these at once, so they need no limit of their own. */
  readonly #quickEnds = new Share(Infinity);

  ofRequest(request: pb.InferRequest): Share {
    const byModel = request.sequenceStart ? this.#sequenceStarts : this.#requests;
    const share = byModel.get(request.model) ?? new Share(MOST_OPEN_REQUESTS);
    byModel.set(request.model, share);
    return share;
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
