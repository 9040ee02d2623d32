import { type CallOptions, Deadline } from "./deadline.js";
import { invalid, TensorLeaseError } from "./errors.js";
import { Lease } from "./lease.js";
import { LeaseMemory } from "./lease-memory.js";
import type { LeasePlans } from "./lease-plan.js";
import type { LayoutOptions } from "./options.js";
import { Queue } from "./queue.js";
import type { Region } from "./region.js";

/** A place in a pool. Its region is absent if that must be replaced. */
interface Spare {
  region?: Region;
}

/**
 * A fixed number of leases of one layout, shared by concurrent callers. It replaces a lease if its
 * memory was lost or the model was reloaded.
 */
export class Pool {
  readonly #plans: LeasePlans;
  readonly #options: LayoutOptions;
  /** The memory of each lease that is closed and settled. */
  readonly #free: Queue<Spare>;

  private constructor(plans: LeasePlans, options: LayoutOptions) {
    this.#plans = plans;
    this.#options = options;
    this.#free = new Queue<Spare>(plans.model.keeper.dispatcher, []);
  }

  /** @internal */
  static async fill(
    plans: LeasePlans,
    size: number,
    options: LayoutOptions,
    deadline: Deadline,
  ): Promise<Pool> {
    if (!Number.isSafeInteger(size) || size < 1) {
      throw invalid(`a pool's size must be a whole number from 1 up, not ${size}`);
    }
    const pool = new Pool(plans, options);
    try {
      for (let count = 0; count < size; count++) {
        const { region } = await pool.#layOut({}, deadline);
        pool.#free.put({ region });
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
    const memory = await this.#layOut(spare, deadline).catch((error) => {
      this.#free.put(spare);
      throw error;
    });
    return new Lease(memory, (region) => this.#free.put({ region })).zeroed(deadline);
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

  /** Releases the pool's memory. Acquired leases are released when they are closed. */
  close(): void {
    const closed = new TensorLeaseError("LEASE_UNKNOWN", "this pool is closed");
    this.#free.close(closed, ({ region }) => region?.discard());
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** Empties `spare` once it has the plan, and uses that region if it fits. */
  #layOut(spare: Spare, deadline: Deadline): Promise<LeaseMemory> {
    return this.#plans.withPlan(this.#options, deadline, async (plan) => {
      // Only the next daemon can say what was lost.
      await this.#plans.model.keeper.dispatcher.untilUp(deadline);
      let { region } = spare;
      spare.region = undefined;
      if (region && (region.problem || region.info.byteSize < plan.part.byteSize)) {
        region.discard();
        region = undefined;
      }
      return LeaseMemory.take(this.#plans, plan, this.#options, deadline, region);
    });
  }
}
