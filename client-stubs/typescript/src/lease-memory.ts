import type { Deadline } from "./deadline.js";
import { after, isRefusal, TensorLeaseError } from "./errors.js";
import type { LeasePlan, LeasePlans } from "./lease-plan.js";
import { LeaseTensors } from "./lease-tensors.js";
import type { LayoutOptions } from "./options.js";
import { type Destination, PendingRequest } from "./pending-request.js";
import { Queue } from "./queue.js";
import type { Region } from "./region.js";
import type { Result } from "./result.js";
import type { Encoded } from "./tensor.js";
import type { pb } from "./wire.js";

/** A place in the order of a lease's calls. */
export interface Reservation {
  infer(request: pb.InferRequest, destination: Destination): Promise<Result>;
  /** Gives the place up, whether or not it was used. */
  end(): void;
}

/** Runs a lease's writes and requests in order, without disturbing abandoned ones. */
export class LeaseMemory {
  readonly plans: LeasePlans;
  readonly plan: LeasePlan;
  readonly region: Region;
  readonly #tensors: LeaseTensors;
  /** A lock that keeps calls in order. It is held until the caller has its result. */
  readonly #turn: Queue<null>;
  /** A lock that is held while a request or a copy, even an abandoned one, can touch the region. */
  readonly #memory: Queue<null>;
  /** Inputs that were written while the region was locked, and have yet to be copied in. */
  readonly #privateCopies = new Map<pb.LayoutTensor, Uint8Array>();

  private constructor(plans: LeasePlans, plan: LeasePlan, region: Region, options: LayoutOptions) {
    this.plans = plans;
    this.plan = plan;
    this.region = region;
    this.#tensors = new LeaseTensors(plan, region.info.id, options);
    this.#turn = new Queue(region.session.dispatcher, [null]);
    this.#memory = new Queue(region.session.dispatcher, [null]);
  }

  /** Lays a plan out in `given`, or else in a region from the cache. */
  static async take(
    plans: LeasePlans,
    plan: LeasePlan,
    options: LayoutOptions,
    deadline: Deadline,
    given?: Region,
  ): Promise<LeaseMemory> {
    let region = given;
    try {
      const { byteSize, placement } = plan.part;
      const cache = await plans.model.keeper.cache(deadline);
      region ??= await cache.take(Number(byteSize), placement, options.waitForRoom ?? 0, deadline);
      return new LeaseMemory(plans, plan, region, options);
    } catch (error) {
      region?.giveBack();
      throw error;
    }
  }

  /** Once no request can touch the region, passes it on. */
  close(passOn = (region: Region) => region.giveBack()): void {
    const closed = new TensorLeaseError("LEASE_UNKNOWN", "this lease is closed");
    this.region.isUsed = true;
    this.#turn.close(closed, () => this.#memory.close(closed, () => passOn(this.region)));
  }

  /** Wipes what earlier uses left. */
  async zero(deadline: Deadline): Promise<void> {
    if (this.region.isUsed) {
      await this.#takeMemory(deadline);
      await deadline.race(this.region.zero().finally(this.#freeMemory));
    }
  }

  async settle(deadline: Deadline): Promise<void> {
    await this.#beginTurn(deadline);
    try {
      await this.#takeMemory(deadline);
      this.#freeMemory();
    } finally {
      this.#endTurn();
    }
  }

  async write(inputs: Encoded[], deadline: Deadline): Promise<void> {
    const placed = inputs.map((input) => ({ room: this.#tensors.roomFor(input), input }));
    await this.#beginTurn(deadline);
    try {
      const isInPlace = this.#memory.hasItem;
      if (isInPlace) {
        await this.#takeMemory(deadline);
      }
      for (const { room, input } of placed) {
        this.#tensors.setInput(room, input);
        if (room.slice && !isInPlace) {
          this.#privateCopies.set(room, new Uint8Array(input.bytes));
        }
      }
      if (isInPlace) {
        await this.#copyEach(
          placed,
          ({ room, input }) => this.#copyIn(room, input.bytes),
          deadline,
        );
      }
    } finally {
      this.#endTurn();
    }
  }

  /** Completes `request` with this layout, sends it, and reads its outputs. */
  async infer(
    request: pb.InferRequest,
    deadline: Deadline,
    destination: Destination,
  ): Promise<Result> {
    await this.#beginTurn(deadline);
    return this.#infer(request, deadline, destination).finally(this.#endTurn);
  }

  /** For an `infer` whose request is not ready yet, but which later calls must not overtake. */
  reserve(deadline: Deadline): Reservation {
    const turn = this.#beginTurn(deadline);
    turn.catch(() => {}); // It is reported by `infer`, or not wanted.
    return {
      infer: async (request, destination) => {
        await turn;
        return this.#infer(request, deadline, destination);
      },
      end: () => void turn.then(this.#endTurn, () => {}),
    };
  }

  async #infer(
    request: pb.InferRequest,
    deadline: Deadline,
    destination: Destination,
  ): Promise<Result> {
    const { region, plans } = this;
    await this.#takeMemory(deadline);
    request.model = plans.model.name;
    request.version = plans.model.version;
    this.#tensors.complete(request);
    const pending = new PendingRequest(region.session, request, region, deadline, this.#freeMemory);
    try {
      return await pending.infer(destination);
    } catch (error) {
      if (isRefusal(error, "MODEL_CHANGED")) {
        plans.forget();
      }
      throw error;
    }
  }

  async #beginTurn(deadline: Deadline): Promise<void> {
    await this.#turn.take(deadline);
    this.#checkSound(this.#endTurn);
  }

  readonly #endTurn = (): void => this.#turn.put(null);

  /** Waits until nothing else can touch the region, and copies in what was written meanwhile. */
  async #takeMemory(deadline: Deadline): Promise<void> {
    await this.#memory.take(deadline);
    this.#checkSound(this.#freeMemory);
    if (this.#privateCopies.size > 0) {
      const copies = [...this.#privateCopies];
      this.#privateCopies.clear();
      await this.#copyEach(copies, ([room, bytes]) => this.#copyIn(room, bytes), deadline);
      await this.#memory.take(deadline);
    }
  }

  readonly #freeMemory = (): void => this.#memory.put(null);

  #checkSound(giveUp: () => void): void {
    const { problem } = this.region;
    if (problem) {
      giveUp();
      throw after("NOT_RUN", problem);
    }
  }

  /** Frees the memory after the last copy, even if the caller has stopped waiting by then. */
  #copyEach<T>(items: T[], copy: (item: T) => Promise<void>, deadline: Deadline): Promise<void> {
    const copyAll = async () => {
      for (const item of items) {
        await copy(item);
      }
    };
    return deadline.race(copyAll().finally(this.#freeMemory));
  }

  async #copyIn({ slice }: pb.LayoutTensor, bytes: Uint8Array): Promise<void> {
    if (slice) {
      await this.region.write(bytes, Number(slice.offset));
    }
  }
}
