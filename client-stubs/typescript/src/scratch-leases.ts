import { Share } from "./call-limit.js";
import type { Deadline } from "./deadline.js";
import { isRefusal } from "./errors.js";
import type { Region } from "./region.js";

/** The daemon refuses a lease within this if it can never fit. Otherwise it first waits for room. */
const PROMPT_ANSWER_MILLISECONDS = 100;
/** For this long after a wait in vain, requests that can do without a new lease ask for none. */
const REFUSAL_PAUSE_MILLISECONDS = 2000;

/** The lease cache, as far as it is needed here. */
interface Cache {
  takeIdle(size: number): Region | undefined;
  take(size: number, placement: undefined, wait: number, deadline: Deadline): Promise<Region>;
}

export function isForWantOfRoom(error: unknown): boolean {
  return isRefusal(error, "OUT_OF_MEMORY", "QUOTA_EXCEEDED");
}

/** The leases that plain requests take by themselves, and can mostly do without. */
export class ScratchLeases {
  readonly #cache: Cache;
  readonly #inUse = new Set<Region>();
  /** One request at a time asks in turn, so that a lease that is being granted is not overlooked. */
  readonly #turn = new Share(1);
  #pausedUntil = 0;

  constructor(cache: Cache) {
    this.#cache = cache;
  }

  /** Gives nothing if there is no room, while there is still time to do without. */
  async takeIfFree(size: number, wait: number, deadline: Deadline): Promise<Region | undefined> {
    const askedAt = performance.now();
    const idle = this.#cache.takeIdle(size);
    if (idle || askedAt < this.#pausedUntil) {
      return idle && this.#claim(idle);
    }
    try {
      const halfway = deadline.halfway(PROMPT_ANSWER_MILLISECONDS);
      return this.#claim(await this.#cache.take(size, undefined, wait, halfway));
    } catch (error) {
      this.#pauseIfWaited(error, askedAt);
      if (isForWantOfRoom(error) || (isRefusal(error, "TIMEOUT") && !deadline.error())) {
        return undefined;
      }
      throw error;
    }
  }

  /** Asks again for as long as earlier requests have leases to give back. */
  async takeInTurn(size: number, wait: number, deadline: Deadline): Promise<Region> {
    await this.#turn.enter(deadline);
    try {
      for (;;) {
        const [wasBusy, askedAt] = [this.#inUse.size > 0, performance.now()];
        try {
          return this.#claim(await this.#cache.take(size, undefined, wait, deadline));
        } catch (error) {
          const mayFit = this.#pauseIfWaited(error, askedAt);
          if (!(isForWantOfRoom(error) && mayFit && (wasBusy || this.#inUse.size > 0))) {
            throw error;
          }
        }
      }
    } finally {
      this.#turn.leave();
    }
  }

  /** No request will wait for this region any more. */
  forget(region: Region): void {
    this.#inUse.delete(region);
  }

  #claim(region: Region): Region {
    this.#inUse.add(region);
    return region;
  }

  #pauseIfWaited(error: unknown, askedAt: number): boolean {
    const now = performance.now();
    const wasSlow = isForWantOfRoom(error) && now - askedAt >= PROMPT_ANSWER_MILLISECONDS;
    const hasWaited = wasSlow || isRefusal(error, "TIMEOUT");
    if (hasWaited) {
      this.#pausedUntil = now + REFUSAL_PAUSE_MILLISECONDS;
    }
    return hasWaited;
  }
}
