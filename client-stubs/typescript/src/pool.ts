import { type CallOptions, Deadline } from "./deadline.js";
import { invalid, TensorLeaseError } from "./errors.js";
import { Lease } from "./lease.js";
import type { LayoutOptions } from "./options.js";
import type { Planner } from "./planner.js";
import { Queue } from "./queue.js";
import type { Region } from "./region.js";
import type { pb } from "./wire.js";
import { Workspace } from "./workspace.js";

/**
 * A fixed number of leases of one layout, which concurrent callers take turns with. It replaces
 * memory that was lost, and follows a model that was reloaded.
 */
export class Pool {
  readonly #planner: Planner;
  readonly #options: LayoutOptions;
  /** The memory of each lease that is closed and settled. It is empty if that must be replaced. */
  readonly #free: Queue<Region[]>;

  private constructor(planner: Planner, options: LayoutOptions) {
    this.#planner = planner;
    this.#options = options;
    this.#free = new Queue<Region[]>(planner.link, []);
  }

  /** @internal */
  static async fill(
    planner: Planner,
    size: number,
    options: LayoutOptions,
    deadline: Deadline,
  ): Promise<Pool> {
    if (!Number.isSafeInteger(size) || size < 1) {
      throw invalid(`a pool's size must be a whole number from 1 up, not ${size}`);
    }
    const pool = new Pool(planner, options);
    try {
      for (let count = 0; count < size; count++) {
        pool.#free.put((await pool.#layOut([], deadline)).regions);
      }
    } catch (error) {
      pool.close();
      throw error;
    }
    return pool;
  }

  /**
   * Waits for a lease that no caller and no request is using. Closing it gives it back. It is
   * zeros, and its inputs have the layout's shapes.
   */
  async acquire(options?: CallOptions): Promise<Lease> {
    const deadline = new Deadline(options);
    const spare = await this.#free.take(deadline);
    const workspace = await this.#layOut(spare, deadline).catch((error) => {
      this.#free.put(spare);
      throw error;
    });
    return new Lease(workspace, (regions) => this.#free.put(regions)).zeroed(deadline);
  }

  /** Acquires a lease for as long as `work` runs. */
  async use<T>(work: (lease: Lease) => Promise<T>, options?: CallOptions): Promise<T> {
    const lease = await this.acquire(options);
    try {
      return await work(lease);
    } finally {
      lease.close();
    }
  }

  /** Releases the pool's memory, that of acquired leases once they are closed. */
  close(): void {
    this.#free.close(new TensorLeaseError("LEASE_UNKNOWN", "this pool is closed"), discard);
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** Empties `spare` once it has the plan, and uses those regions if they fit. */
  #layOut(spare: Region[], deadline: Deadline): Promise<Workspace> {
    return this.#planner.withPlan(this.#options, deadline, async (plan) => {
      await this.#planner.link.session(deadline); // Only the next daemon can say what was lost.
      const kept = keepIfFit(spare.splice(0), plan.layout);
      return Workspace.take(this.#planner, plan, this.#options, deadline, kept);
    });
  }
}

function keepIfFit(regions: Region[], { parts }: pb.Layout): Region[] {
  const fits = (region: Region, index: number) =>
    !region.problem && region.info.byteSize >= (parts[index]?.byteSize ?? 0n);
  if (regions.length === parts.length && regions.every(fits)) {
    return regions;
  }
  discard(regions);
  return [];
}

function discard(regions: Region[]): void {
  for (const region of regions) {
    region.session.stock.discard(region);
  }
}
