import { Deadline } from "./deadline.js";
import { TensorLeaseError } from "./errors.js";
import { micros } from "./options.js";
import { Region, type RegionOwner } from "./region.js";
import { isForWantOfRoom, ScratchLeases } from "./scratch-leases.js";
import type { Session } from "./session.js";
import { methods, pb } from "./wire.js";

const SMALLEST_CLASS = 64 << 10;
/** An idle region serves requests down to this fraction of its size. */
const MOST_SLACK = 4;
/** The longest that closing anything waits for the daemon. */
export const CLOSE_WAIT_MILLISECONDS = 2000;

export interface CacheLimits {
  warmBytes: number;
  warmTime: number;
}

/** Rounds up by at most an eighth. */
function sizeClass(size: number): number {
  const step = Math.max(2 ** Math.ceil(Math.log2(size)) / 16, 1);
  return Math.ceil(size / step) * step;
}

/**
 * Tracks a session's regions. It keeps idle ones for a while, so that the next lease needs no call
 * or registration.
 */
export class LeaseCache implements RegionOwner {
  readonly session: Session;
  readonly scratch = new ScratchLeases(this);
  readonly #limits: CacheLimits;
  readonly #regions = new Map<bigint, Region>();
  /** How often they have been listed for a new daemon to keep. */
  #listings = 0;
  /** Oldest first, each with the timer that discards it. */
  readonly #idle = new Map<Region, NodeJS.Timeout>();
  /** Releases in progress, which `close` must wait for. */
  readonly #releasing = new Set<Region>();
  /** Calls for a lease that are under way, and whether memory ran short during them. */
  #asking = 0;
  #isShort = false;

  constructor(session: Session, limits: CacheLimits) {
    this.session = session;
    this.#limits = limits;
  }

  /** The leases that the next daemon is to keep. It releases all others. */
  listForResuming(): bigint[] {
    this.#listings++;
    return [...this.#regions.keys()];
  }

  /** An idle region that fits, or else a new one. `wait` is how long to queue for room. */
  async take(
    exact: number,
    placement: pb.Placement | undefined,
    wait: number,
    deadline: Deadline,
  ): Promise<Region> {
    const isOnHost = (placement?.memory ?? 0) <= pb.MemoryKind.MEMORY_KIND_HOST;
    const idle = isOnHost && this.takeIdle(exact);
    if (idle) {
      return idle;
    }
    // Rounding up must not make a lease wait or fail.
    const rounded = Math.max(sizeClass(exact), SMALLEST_CLASS);
    if (rounded > exact && !wait) {
      try {
        return await this.#lease(placement, rounded, 0, deadline);
      } catch (error) {
        if (!isForWantOfRoom(error)) {
          throw error;
        }
      }
    }
    return this.#lease(placement, exact, wait, deadline);
  }

  /** Takes back a region that no request can touch. */
  keep(region: Region): void {
    const { warmBytes, warmTime } = this.#limits;
    this.scratch.forget(region);
    // The handle of GPU memory may still be open somewhere.
    const isPlain = !region.isOnGpu && !region.info.fallbackReason;
    if (!isPlain || region.problem || this.#isShort || region.byteSize > warmBytes) {
      this.discard(region);
      return;
    }
    this.#idle.set(region, setTimeout(() => this.discard(region), warmTime).unref());
    let room = warmBytes;
    for (const idle of [...this.#idle.keys()].reverse()) {
      room -= idle.byteSize;
      if (room < 0) {
        this.discard(idle);
      }
    }
  }

  /** Gives a region back to the daemon, unless that has been done. */
  discard(region: Region): void {
    this.#removeFromIdle(region);
    this.scratch.forget(region);
    if (this.#regions.delete(region.info.id)) {
      void region.close();
      void this.#release(region);
    }
  }

  /** Empties the cache, and caches nothing until our own lease calls are answered. */
  makeRoom(): void {
    this.#isShort = this.#asking > 0;
    for (const idle of this.#idle.keys()) {
      this.discard(idle);
    }
  }

  /** GPU memory stays until its lease is closed, since its handle may be open. */
  lose(ids: bigint[], why: TensorLeaseError): void {
    for (const region of ids.flatMap((id) => this.#regions.get(id) ?? [])) {
      region.lost = why;
      if (!region.isOnGpu) {
        this.discard(region);
      }
    }
  }

  /** Loses the leases that a new daemon has not kept for us. */
  loseAllBut(surviving: bigint[]): void {
    const message = "this lease did not survive a restart of the daemon. Close it and lease anew";
    const missing = [...this.#regions.keys()].filter((id) => !surviving.includes(id));
    this.lose(missing, new TensorLeaseError("LEASE_LOST", message));
  }

  /** Notes the end of the session, and of its host leases with it. */
  endSession(why: TensorLeaseError): void {
    this.session.end = why;
    for (const region of this.#regions.values()) {
      if (!region.isOnGpu) {
        this.discard(region);
      }
    }
  }

  /**
   * The daemon keeps GPU memory, and the inputs of an ensemble that failed, until we release them.
   */
  async releaseAtClose(): Promise<void> {
    const regions = [...this.#regions.values(), ...this.#releasing];
    await Promise.all(regions.map((region) => this.#releaseAfterEnd(region)));
  }

  async #release(region: Region): Promise<void> {
    this.#releasing.add(region);
    await this.session.tell(methods.release, { leaseId: region.info.id }).catch(() => {});
    if (this.session.end) {
      await this.#releaseAfterEnd(region);
    }
    this.#releasing.delete(region);
  }

  async #releaseAfterEnd(region: Region): Promise<void> {
    await region.close(); // A copy that is under way still needs the pages.
    const { dispatcher, token } = this.session;
    const request = { session: token, leaseId: region.info.id };
    const deadline = new Deadline({ timeout: CLOSE_WAIT_MILLISECONDS });
    // If this fails, the memory goes with the daemon or with this process.
    await dispatcher.connection.unary(methods.release, request, deadline).catch(() => {});
  }

  takeIdle(size: number): Region | undefined {
    let best: Region | undefined;
    for (const idle of this.#idle.keys()) {
      const limit = best?.byteSize ?? Math.max(size * MOST_SLACK, SMALLEST_CLASS);
      if (size <= idle.byteSize && idle.byteSize <= limit) {
        best = idle;
      }
    }
    return best && this.#removeFromIdle(best);
  }

  #removeFromIdle(region: Region): Region {
    clearTimeout(this.#idle.get(region));
    this.#idle.delete(region);
    return region;
  }

  /** Once it is sent, the call is never cancelled, or we might miss a lease that was granted. */
  #lease(
    placement: pb.Placement | undefined,
    size: number,
    wait: number,
    deadline: Deadline,
  ): Promise<Region> {
    deadline.check();
    const request = {
      byteSize: BigInt(size),
      placement,
      waitUs: micros("waitForRoom", wait || undefined),
      timeoutUs: micros("timeout", Math.max(deadline.at - Date.now(), 0)),
      registerMeanwhile: true,
    };
    return deadline.race(this.#ask(request, deadline), (region) => this.keep(region));
  }

  async #ask(request: Omit<pb.LeaseRequest, "session">, sendBy: Deadline): Promise<Region> {
    this.#asking++;
    try {
      for (;;) {
        const listings = this.#listings;
        const { leases } = await this.session.ask(
          methods.lease,
          request,
          Deadline.background,
          sendBy,
        );
        const region = this.#add(leases[0] as pb.LeaseInfo);
        // If the session was resumed meanwhile, the list of what to keep may have lacked this one.
        if (listings === this.#listings) {
          return await this.#open(region);
        }
        this.discard(region);
      }
    } finally {
      this.#isShort = --this.#asking > 0 && this.#isShort;
    }
  }

  #add(info: pb.LeaseInfo): Region {
    const region = new Region(this, info);
    this.#regions.set(info.id, region);
    return region;
  }

  /** If that fails, the lease is given back. */
  async #open(region: Region): Promise<Region> {
    const failure = await region.open().catch((error) => error);
    const problem = region.problem ?? failure;
    if (problem) {
      void region.close(); // It may have been discarded before it had a file.
      this.discard(region);
      throw problem;
    }
    return region;
  }
}
