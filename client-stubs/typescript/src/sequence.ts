import { Deadline } from "./deadline.js";
import { invalid, isRefusal, TensorLeaseError } from "./errors.js";
import { destinationOf, Lease, type LeaseInferOptions } from "./lease.js";
import type { InferOptions } from "./model.js";
import { encodeRequest, whole } from "./options.js";
import type { Planner } from "./planner.js";
import { Queue } from "./queue.js";
import type { Result } from "./result.js";
import type { Session } from "./session.js";
import { inferOnce, streamOnce } from "./staging.js";
import { CLOSE_MILLISECONDS } from "./stock.js";
import type { Inputs } from "./tensor.js";
import { methods, type pb } from "./wire.js";

/** What names a sequence. */
export interface SequenceOptions {
  /** The id that Triton gets: 1 to 2^63-1, or text. By default the daemon picks one. */
  id?: number | bigint | string;
  /** It belongs to the user, so that processes can take turns. It needs an `id`. */
  shared?: boolean;
  /** `false` continues a shared sequence, where the first step would start it afresh. */
  start?: boolean;
}

/** The options of one step. */
export interface StepOptions extends InferOptions, LeaseInferOptions {
  /** This step is the last. */
  end?: boolean;
}

let lastHandle = 0n;

/** Steps that a stateful model runs in the order of the calls. If the process dies, it is ended. */
export class Sequence {
  readonly #planner: Planner;
  readonly #key: pb.Sequence;
  readonly #turn: Queue<null>;
  /** Whether a first step was sent and not refused, and in which session. */
  #isStarted: boolean;
  #session: Session | undefined;
  /** Whether the daemon may hold it open. */
  #isOpen = false;
  /** Whether a last step was sent and not refused. */
  #isEnded = false;
  #closing: Promise<void> | undefined;

  /** @internal */
  constructor(planner: Planner, { id, shared = false, start = true }: SequenceOptions) {
    if ((shared && id === undefined) || (!shared && !start)) {
      throw invalid("a shared sequence needs an `id`, and only a shared one takes `start: false`");
    }
    this.#planner = planner;
    this.#key = { ...keyOf(id), shared };
    this.#turn = new Queue(planner.link, [null]);
    this.#isStarted = !start;
  }

  /** Runs the next step, on inputs or on a filled lease of the same model. */
  async infer(step: Inputs | Lease, options: StepOptions = {}): Promise<Result> {
    const planner = this.#planner;
    const deadline = new Deadline(options);
    if (!(step instanceof Lease)) {
      return this.#step(options, deadline, (request) =>
        inferOnce(planner, step, request, options, deadline),
      );
    }
    const { link, model, version } = step.workspace.planner;
    if (link !== planner.link || model !== planner.model || version !== planner.version) {
      throw invalid("a step's lease must be of the sequence's client, model and version");
    }
    const place = step.workspace.reserve(deadline);
    const send = (request: pb.InferRequest) => place.infer(request, destinationOf(options));
    return this.#step(options, deadline, send).finally(place.drop);
  }

  /** Runs the next step of a model that is decoupled too. */
  async *stream(inputs: Inputs, options: StepOptions = {}): AsyncGenerator<Result, void> {
    const deadline = new Deadline(options);
    yield* await this.#step(options, deadline, (request) =>
      streamOnce(this.#planner, inputs, request, options, deadline),
    );
  }

  /**
   * Ends a sequence that has had no last step, unless it is shared: the daemon sends the model one
   * of zeros. Steps that are still waiting fail. If it takes two seconds, it goes on unawaited.
   */
  async close(): Promise<void> {
    this.#closing ??= this.#end();
    try {
      await new Deadline({ timeout: CLOSE_MILLISECONDS }).race(this.#closing);
    } catch (error) {
      if (!isRefusal(error, "TIMEOUT")) {
        throw error;
      }
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #step<T>(
    options: StepOptions,
    deadline: Deadline,
    send: (request: pb.InferRequest) => Promise<T>,
  ): Promise<T> {
    const request = encodeRequest(options);
    await this.#turn.take(deadline);
    try {
      this.#checkNotOver(await this.#planner.link.session(deadline));
      request.sequence = this.#key;
      request.sequenceStart = !this.#isStarted;
      request.sequenceEnd = options.end ?? false;
      const result = await send(request).catch((error) => {
        this.#noteFailure(request, error);
        throw error;
      });
      this.#noteSent(request);
      this.#isOpen = !request.sequenceEnd;
      return result;
    } finally {
      this.#turn.put(null);
    }
  }

  #noteFailure(request: pb.InferRequest, error: unknown): void {
    if (isRefusal(error)) {
      this.#checkNotOver(this.#planner.link.latestSession);
    } else if (request.number > 0n) {
      this.#noteSent(request);
    }
  }

  #noteSent(request: pb.InferRequest): void {
    this.#session ??= this.#planner.link.latestSession;
    this.#isStarted = true;
    this.#isOpen = true;
    this.#isEnded = request.sequenceEnd;
  }

  #checkNotOver(current: Session | undefined): void {
    if (this.#isEnded) {
      throw hasEnded();
    }
    if (this.#session && this.#session !== current && !this.#key.shared) {
      const message =
        "the daemon was stopped and started, which ended this sequence. Begin another";
      throw new TensorLeaseError("SEQUENCE_LOST", message);
    }
  }

  async #end(): Promise<void> {
    await new Promise((stepIsOver) => this.#turn.close(hasEnded(), stepIsOver));
    if (this.#isOpen && !this.#key.shared) {
      const request = { model: this.#planner.model, sequence: this.#key, timeoutUs: 0n };
      await this.#session?.tell(methods.endSequence, request);
    }
  }
}

function hasEnded(): TensorLeaseError {
  const message = "this sequence has ended. Begin another with model.sequence()";
  return new TensorLeaseError("SEQUENCE_NOT_STARTED", message);
}

function keyOf(id: SequenceOptions["id"]): Omit<pb.Sequence, "shared"> {
  if (id === undefined) {
    return { handle: ++lastHandle };
  }
  return typeof id === "string" ? { textId: id } : { id: whole("a sequence's id", id) };
}
