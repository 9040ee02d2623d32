import { placesOf } from "./call-limit.js";
import type { Deadline } from "./deadline.js";
import { after, isRefusal, TensorLeaseError } from "./errors.js";
import { micros } from "./options.js";
import type { Region } from "./region.js";
import { Result } from "./result.js";
import type { Session } from "./session.js";
import { type Results, resultsOf } from "./stream.js";
import { methods, type pb } from "./wire.js";

/** How long the daemon has to report a request's timeout. Only it knows whether the model ran. */
const GRACE_MILLISECONDS = 50;
/** As `inline_limit`, this keeps the daemon from making leases for outputs. */
const NO_LIMIT = 2n ** 64n - 1n;

/** Gives the memory to read an output into, or nothing to leave it unread. */
export type Destination = (output: pb.Tensor, byteSize: number) => Uint8Array | undefined;

export const newMemory: Destination = (_, byteSize) =>
  new Uint8Array(Buffer.allocUnsafeSlow(byteSize).buffer);

/** A request that may be a step. */
export interface StepRequest extends pb.InferRequest {
  /** The session that its `previousStep` was sent in, if that was sent. */
  previousSession?: string;
}

/** A request from its sending until it has settled and its outputs are read. Then it calls `done`. */
export class PendingRequest {
  readonly #session: Session;
  readonly #request: StepRequest;
  readonly #places: number;
  /** Absent if every tensor travels inline. */
  readonly #region: Region | undefined;
  readonly #deadline: Deadline;
  readonly #done: () => void;

  constructor(
    session: Session,
    request: StepRequest,
    region: Region | undefined,
    deadline: Deadline,
    done: () => void,
  ) {
    this.#session = session;
    this.#request = request;
    this.#places = placesOf(request);
    this.#region = region;
    this.#deadline = deadline;
    this.#done = done;
  }

  /** Runs the request. `onResponse` sees the response before its outputs are read. */
  async infer(
    destination: Destination,
    onResponse?: (response: pb.InferResponse) => void,
  ): Promise<Result> {
    const { connection, callLimit } = this.#session.dispatcher;
    const response = await this.#send((lenient) =>
      connection.unary(methods.infer, this.#request, lenient),
    );
    callLimit.ofRequest(this.#request).leave(this.#places);
    onResponse?.(response);
    try {
      const reading = this.#readOutputs(response, destination).finally(this.#done);
      // Only reading from the daemon can be slow, so only that is given up on.
      return await (this.#region?.isOnGpu ? this.#deadline.race(reading) : reading);
    } catch (error) {
      throw error instanceof TensorLeaseError ? after("RAN", error) : error;
    }
  }

  /** As `infer`, for a decoupled model. It resolves when the first answer has come. */
  async stream(): Promise<Results> {
    const { connection, callLimit } = this.#session.dispatcher;
    const request = this.#request;
    const { replies, first } = await this.#send(async (lenient) => {
      const replies = connection.stream(methods.inferStream, { request }, lenient);
      return { replies, first: await replies.next() };
    });
    replies.ended
      .finally(() => callLimit.ofRequest(request).leave(this.#places))
      .then((error) => error && this.#settle(error))
      .then(this.#done);
    return resultsOf(first, replies, this.#deadline);
  }

  /** Takes a place among the open calls, which the caller must give back unless this fails. */
  async #send<T>(rpc: (lenient: Deadline) => Promise<T>): Promise<T> {
    const [session, request, deadline] = [this.#session, this.#request, this.#deadline];
    const share = session.dispatcher.callLimit.ofRequest(request);
    await share.enter(deadline, this.#places)?.catch((error) => {
      this.#done();
      throw error;
    });
    if (request.previousSession && request.previousSession !== session.token) {
      // A shared sequence outlasts its session, but the numbers of its steps do not.
      request.previousStep = 0n;
    }
    request.session = session.token;
    request.number ||= session.dispatcher.nextNumber();
    request.inlineLimit = NO_LIMIT;
    const attempt = () => {
      request.timeoutUs = micros("timeout", Math.max(deadline.at - Date.now(), 0));
      return rpc(deadline.extended(GRACE_MILLISECONDS));
    };
    try {
      return await session.dispatcher.call(deadline, attempt, { owner: session });
    } catch (error) {
      share.leave(this.#places);
      if (this.#region && isRefusal(error, "LEASE_LOST", "LEASE_UNKNOWN")) {
        this.#region.lost ??= error;
      }
      this.#settle(error).then(this.#done);
      throw error;
    }
  }

  /** A step is settled even without memory, so that it cannot arrive late. */
  async #settle(error: unknown): Promise<void> {
    if (this.#region || this.#request.sequence) {
      await this.#session.settle(this.#request.number, error);
    }
  }

  async #readOutputs(response: pb.InferResponse, destination: Destination): Promise<Result> {
    const fetched = new Map<string, Uint8Array>();
    for (const output of response.outputs) {
      const { slice } = output;
      const bytes = slice && destination(output, Number(slice.byteSize));
      if (bytes) {
        await this.#read(this.#region as Region, bytes, Number(slice.offset));
        fetched.set(output.name, bytes);
      }
    }
    return new Result(response, fetched);
  }

  async #read(region: Region, into: Uint8Array, offset: number): Promise<void> {
    if (!region.isOnGpu) {
      return region.read(into, offset);
    }
    // Once the caller has given up, its array must not be written to.
    const own = Buffer.allocUnsafe(into.length);
    await region.read(own, offset);
    this.#deadline.check();
    into.set(own);
  }
}
