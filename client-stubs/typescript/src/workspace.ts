import type { Deadline } from "./deadline.js";
import { after, isRefusal, mismatch, TensorLeaseError } from "./errors.js";
import { type LayoutOptions, micros, whole } from "./options.js";
import type { Plan, Planner } from "./planner.js";
import { Queue } from "./queue.js";
import type { Region } from "./region.js";
import { Result } from "./result.js";
import type { Session } from "./session.js";
import { type Results, resultsOf } from "./stream.js";
import type { Encoded } from "./tensor.js";
import { methods, pb } from "./wire.js";

/** How long the daemon has to report a request's timeout. Only it knows whether the model ran. */
const TIMEOUT_GRACE_MILLISECONDS = 250;

/** A place in the order of a workspace's calls. */
export interface Reservation {
  infer(request: pb.InferRequest, destination: Destination): Promise<Result>;
  /** Gives the place up, whether or not it was used. */
  end(): void;
}

/** Gives the memory to read an output into, or nothing to leave it unread. */
export type Destination = (output: pb.Tensor, byteSize: number) => Uint8Array | undefined;

export const newMemory: Destination = (_, byteSize) =>
  new Uint8Array(Buffer.allocUnsafeSlow(byteSize).buffer);

/** A layout in memory: what a `Lease` has, and what `model.infer` uses for one request. */
export class Workspace {
  readonly planner: Planner;
  readonly plan: Plan;
  /** One for each part of the layout. */
  readonly regions: Region[];
  readonly #session: Session;
  readonly #inputs = new Map<string, pb.Tensor>();
  readonly #outputs: pb.RequestedOutput[];
  /** Keeps calls in order. Its one item is out until the caller has its answer. */
  readonly #turn: Queue<null>;
  /** Its one item is out while a request or a copy, even an abandoned one, can touch the regions. */
  readonly #memory: Queue<null>;
  /** Inputs that were written while that item was out, and have yet to be copied in. */
  readonly #deferred = new Map<pb.LayoutTensor, Uint8Array>();

  private constructor(
    planner: Planner,
    plan: Plan,
    session: Session,
    regions: Region[],
    options: LayoutOptions,
  ) {
    this.planner = planner;
    this.plan = plan;
    this.regions = regions;
    this.#session = session;
    this.#turn = new Queue(planner.link, [null]);
    this.#memory = new Queue(planner.link, [null]);
    const classes = new Map(Object.entries(options.classification ?? {}));
    this.#outputs = plan.layout.outputs.map((room) => ({
      name: room.name,
      slice: this.#sliceOf(room),
      classification: Number(whole("a number of classes", classes.get(room.name) ?? 0)),
    }));
    for (const room of plan.layout.inputs) {
      if (room.slice && room.datatype !== pb.DataType.DATA_TYPE_BYTES) {
        this.#setInput(room, { shape: room.shape, bytes: new Uint8Array() });
      }
    }
  }

  /** Takes a region for each part of a layout, unless they are `given`. */
  static async take(
    planner: Planner,
    plan: Plan,
    options: LayoutOptions,
    deadline: Deadline,
    given: Region[] = [],
  ): Promise<Workspace> {
    const regions = [...given];
    try {
      const session = await planner.link.session(deadline);
      for (const part of plan.layout.parts.slice(regions.length)) {
        regions.push(await session.stock.take(part, options.waitForRoom ?? 0, deadline));
      }
      return new Workspace(planner, plan, regions[0]?.session ?? session, regions, options);
    } catch (error) {
      shelve(regions);
      throw error;
    }
  }

  /** Once no request can touch the regions, passes them on. */
  close(passOn: (regions: Region[]) => void = shelve): void {
    const closed = new TensorLeaseError("LEASE_UNKNOWN", "this lease is closed");
    for (const region of this.regions) {
      region.isUsed = true;
    }
    this.#turn.close(closed, () => this.#memory.close(closed, () => passOn(this.regions)));
  }

  /** Wipes what earlier uses left. */
  async zero(deadline: Deadline): Promise<void> {
    const used = this.regions.filter((region) => region.isUsed);
    if (used.length > 0) {
      await this.#takeMemory(deadline);
      await this.#copyEach(used, (region) => region.zero(), deadline);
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

  async write(inputs: Map<string, Encoded>, deadline: Deadline): Promise<void> {
    const placed = [...inputs].map(([name, input]) => ({
      room: this.#roomFor(name, input),
      input,
    }));
    await this.#beginTurn(deadline);
    try {
      const isInPlace = this.#memory.hasItem;
      if (isInPlace) {
        await this.#takeMemory(deadline);
      }
      for (const { room, input } of placed) {
        this.#setInput(room, input);
        if (room.slice && !isInPlace) {
          this.#deferred.set(room, new Uint8Array(input.bytes));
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
    destination = newMemory,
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

  /**
   * As `infer`, for a decoupled model, in a workspace that nothing else uses. It resolves when the
   * first answer has come.
   */
  async stream(request: pb.InferRequest, deadline: Deadline): Promise<Results> {
    const { channel, openCalls } = this.planner.link;
    const { replies, first } = await this.#send(request, deadline, async (lenient) => {
      const replies = channel.stream(methods.inferStream, { request }, lenient);
      return { replies, first: await replies.next() };
    });
    replies.ended
      .finally(() => openCalls.ofRequest(request).leave())
      .then((error) => error && this.#session.settle(request.number, error))
      .then(this.#freeMemory);
    return resultsOf(first, replies, deadline);
  }

  async #infer(
    request: pb.InferRequest,
    deadline: Deadline,
    destination: Destination,
  ): Promise<Result> {
    const { channel, openCalls } = this.planner.link;
    const response = await this.#send(request, deadline, (lenient) =>
      channel.unary(methods.infer, request, lenient),
    );
    openCalls.ofRequest(request).leave();
    // Only reading from the daemon can be slow, so only that is given up on.
    const bound = this.regions.some((region) => region.isOnGpu) ? deadline : undefined;
    try {
      const reading = this.#readOutputs(response, destination, bound).finally(this.#freeMemory);
      return await (bound?.race(reading) ?? reading);
    } catch (error) {
      throw error instanceof TensorLeaseError ? after("RAN", error) : error;
    }
  }

  /**
   * Takes the memory and a place among the open calls, which the caller must give back. If it
   * fails, it gives them back itself, the memory once the request has settled.
   */
  async #send<T>(
    request: pb.InferRequest,
    deadline: Deadline,
    rpc: (lenient: Deadline) => Promise<T>,
  ): Promise<T> {
    const share = this.planner.link.openCalls.ofRequest(request);
    await this.#takeMemory(deadline);
    await share.enter(deadline)?.catch((error) => {
      this.#freeMemory();
      throw error;
    });
    request.session = this.#session.token;
    request.number = this.#session.nextNumber();
    request.model = this.planner.model;
    request.version = this.planner.version;
    request.modelRevision = this.plan.layout.modelRevision;
    request.inputs = [...this.#inputs.values()];
    request.outputs = this.#outputs;
    const attempt = () => {
      request.timeoutUs = micros("timeout", Math.max(deadline.at - Date.now(), 0));
      return rpc(deadline.extended(TIMEOUT_GRACE_MILLISECONDS));
    };
    try {
      return await this.planner.link.call(deadline, attempt, { owner: this.#session });
    } catch (error) {
      share.leave();
      this.#noteFailure(error);
      this.#session.settle(request.number, error).then(this.#freeMemory);
      throw error;
    }
  }

  /** Keeps what made a request fail from being used again. */
  #noteFailure(error: unknown): void {
    if (isRefusal(error, "MODEL_CHANGED")) {
      this.planner.distrust();
    } else if (isRefusal(error, "LEASE_LOST", "LEASE_UNKNOWN")) {
      for (const region of this.regions) {
        region.lost ??= error;
      }
    }
  }

  /** Outputs of unknown size may lie in new leases, which are released once they are read. */
  async #readOutputs(
    response: pb.InferResponse,
    destination: Destination,
    bound?: Deadline,
  ): Promise<Result> {
    const { stock } = this.#session;
    const adoptions = response.leases.map((info) => stock.adopt(info));
    try {
      const regions =
        adoptions.length > 0 ? [...this.regions, ...(await Promise.all(adoptions))] : this.regions;
      const fetched = new Map<string, Uint8Array>();
      for (const output of response.outputs) {
        const { slice } = output;
        const bytes = slice && destination(output, Number(slice.byteSize));
        if (bytes) {
          const region = regions.find((each) => each.info.id === slice.leaseId) as Region;
          await readWithin(bound, region, bytes, Number(slice.offset));
          fetched.set(output.name, bytes);
        }
      }
      return new Result(response, fetched);
    } finally {
      for (const adoption of adoptions) {
        adoption.then((region) => stock.discard(region)).catch(() => {});
      }
    }
  }

  async #beginTurn(deadline: Deadline): Promise<void> {
    await this.#turn.take(deadline);
    this.#checkSound(this.#endTurn);
  }

  readonly #endTurn = (): void => this.#turn.put(null);

  /** Waits until nothing else can touch the regions, and copies in what was written meanwhile. */
  async #takeMemory(deadline: Deadline): Promise<void> {
    await this.#memory.take(deadline);
    this.#checkSound(this.#freeMemory);
    if (this.#deferred.size > 0) {
      const deferred = [...this.#deferred];
      this.#deferred.clear();
      await this.#copyEach(deferred, ([room, bytes]) => this.#copyIn(room, bytes), deadline);
      await this.#memory.take(deadline);
    }
  }

  readonly #freeMemory = (): void => this.#memory.put(null);

  #checkSound(giveUp: () => void): void {
    const problem = this.regions.find((region) => region.problem)?.problem;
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

  async #copyIn({ slice, part }: pb.LayoutTensor, bytes: Uint8Array): Promise<void> {
    if (slice) {
      await this.regions[part]?.write(bytes, Number(slice.offset));
    }
  }

  #roomFor(name: string, { bytes }: Encoded): pb.LayoutTensor {
    const room = this.plan.layout.inputs.find((each) => each.name === name);
    if (!room) {
      throw mismatch(
        name,
        "is not in this lease: name an optional input in `shapes` to include it",
      );
    }
    if (room.slice && bytes.length > room.slice.byteSize) {
      const sizes = `needs ${bytes.length} bytes, but the lease has room for ${room.slice.byteSize}`;
      throw mismatch(name, `${sizes}. Lease with larger \`shapes\` or \`byteSizes\``);
    }
    return room;
  }

  #setInput(room: pb.LayoutTensor, { shape, bytes }: Encoded): void {
    const content = room.slice ? { slice: this.#sliceOf(room) } : { data: new Uint8Array(bytes) };
    this.#inputs.set(room.name, { name: room.name, datatype: room.datatype, shape, ...content });
  }

  #sliceOf({ slice, part }: pb.LayoutTensor): pb.Slice | undefined {
    return slice && { ...slice, leaseId: (this.regions[part] as Region).info.id };
  }
}

/** Once `bound` has ended, the caller has its array back, and that must not change any more. */
async function readWithin(
  bound: Deadline | undefined,
  region: Region,
  into: Uint8Array,
  offset: number,
): Promise<void> {
  if (!bound) {
    return region.read(into, offset);
  }
  const own = Buffer.allocUnsafe(into.length);
  await region.read(own, offset);
  bound.check();
  into.set(own);
}

function shelve(regions: Region[]): void {
  for (const region of regions) {
    region.session.stock.shelve(region);
  }
}
