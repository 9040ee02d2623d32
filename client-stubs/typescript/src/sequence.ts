import { Deadline } from "./deadline.js";
import { invalid, isRefusal, TensorLeaseError } from "./errors.js";
import { destinationOf, Lease, type LeaseInferOptions } from "./lease.js";
import { CLOSE_WAIT_MILLISECONDS } from "./lease-cache.js";
import type { ModelHandle } from "./model-handle.js";
import { encodeRequest, type InferOptions, whole } from "./options.js";
import type { StepRequest } from "./pending-request.js";
import { Queue } from "./queue.js";
import { inferPlain, streamPlain } from "./request-builder.js";
import { Result } from "./result.js";
import type { Session } from "./session.js";
import { cancellable } from "./stream.js";
import type { Inputs } from "./tensor.js";
import { methods, type pb } from "./wire.js";

/** What names a sequence. */
export interface SequenceOptions {
  /** The id that Triton gets: 1 to 2^64-1, or text. By default the daemon picks one. */
  id?: number | bigint | string;
  /** It belongs to the user, so that processes can take turns. It needs an `id`. */
  shared?: boolean;
  /** `false` continues a shared sequence. By default the first step restarts it. */
  start?: boolean;
}

/** The options of one step. */
export interface StepOptions extends InferOptions, LeaseInferOptions {
  /** This step is the last. */
  end?: boolean;
}

/** A step that is ready for its turn. */
interface Step<T> {
  deadline: Deadline;
  send(request: pb.InferRequest): Promise<T>;
  end?(): void;
}

let lastHandle = 0n;

/**
 * Steps that a stateful model runs in the order of the calls. If the process dies, it is ended.
 *
 * If a step does not run, later ones fail with `"SEQUENCE_STEP_MISSED"`. You may retry a step that
 * rejected with the outcome `"NOT_RUN"`, if no other step was called meanwhile.
 */
export class Sequence {
  readonly #model: ModelHandle;
  readonly #key: pb.Sequence;
  /** Its entry among the sequences that a resumed session keeps. */
  readonly #holding: pb.Holdings_OpenSequence;
  readonly #start: boolean;
  readonly #turn: Queue<null>;
  /** The session of the first step that may have run. */
  #session: Session | undefined;
  /** Whether a last step was sent and not refused. */
  #isEnded = false;
  /** How many steps were called for, and have yet to resolve or reject. */
  #stepsUnderWay = 0;
  /** The numbers of the step that the next must follow, and of the last that is known to have run. */
  #latest = 0n;
  #lastRun = 0n;
  /** The latest step that may or may not have run. */
  #inDoubt: Pick<pb.InferRequest, "number" | "session"> | undefined;
  /** Whether the last step returned its result, so that ending cannot be delayed by it. */
  #isAtRest = true;
  #closing: Promise<void> | undefined;

  /** @internal */
  constructor(model: ModelHandle, { id, shared = false, start = true }: SequenceOptions) {
    if ((shared && id === undefined) || (!shared && !start)) {
      throw invalid("a shared sequence needs an `id`, and only a shared one takes `start: false`");
    }
    this.#model = model;
    this.#key = { ...keyOf(id), shared };
    this.#holding = { model: model.name, sequence: this.#key };
    this.#start = start;
    this.#turn = new Queue(model.keeper.dispatcher, [null]);
  }

  /** Runs the next step, on inputs or on a filled lease of the same model. */
  async infer(step: Inputs | Lease, options: StepOptions = {}): Promise<Result> {
    const model = this.#model;
    return this.#step(options, () => {
      const deadline = new Deadline(options);
      if (!(step instanceof Lease)) {
        return {
          deadline,
          send: (request) => inferPlain(model, { inputs: step, request, options, deadline }),
        };
      }
      const { keeper, name, version } = step.memory.plans.model;
      if (keeper !== model.keeper || name !== model.name || version !== model.version) {
        throw invalid("a step's lease must be of the sequence's client, model and version");
      }
      const destination = destinationOf(options);
      const { infer, end } = step.memory.reserve(deadline);
      return { deadline, send: (request) => infer(request, destination), end };
    });
  }

  /** Runs the next step of a model that is decoupled too. */
  stream(inputs: Inputs, options: StepOptions = {}): AsyncGenerator<Result, void> {
    return cancellable(options, (deadline) =>
      this.#step(options, () => ({
        deadline,
        send: (request) => streamPlain(this.#model, { inputs, request, options, deadline }),
      })),
    );
  }

  /**
   * Ends a sequence that has had no last step, unless it is shared: the daemon sends a last step of
   * zeros. Steps that are still queued fail. This waits up to two seconds for the end, or not at
   * all if the last step failed or was a stream, and so may still be running.
   */
  async close(): Promise<void> {
    this.#closing ??= this.#end();
    try {
      await new Deadline({ timeout: CLOSE_WAIT_MILLISECONDS }).race(this.#closing);
    } catch (error) {
      if (!isRefusal(error, "TIMEOUT")) {
        throw error;
      }
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /**
   * Runs a step in its turn. It is numbered at once, and names the step before it. So the daemon
   * refuses it if that one did not run, even if `prepare` is what failed.
   */
  async #step<T>(options: StepOptions, prepare: () => Step<T>): Promise<T> {
    const { dispatcher } = this.#model.keeper;
    const [previous, number] = [this.#latest, dispatcher.nextNumber()];
    this.#latest = number;
    const isAlone = ++this.#stepsUnderWay === 1;
    let step: Step<T> | undefined;
    let hasTurn = false;
    try {
      step = prepare();
      const request: StepRequest = encodeRequest(options);
      await this.#turn.take(step.deadline);
      hasTurn = true;
      await dispatcher.untilUp(step.deadline);
      this.#checkNotOver();
      request.number = number;
      request.previousStep = previous === this.#lastRun ? 0n : previous;
      if (previous === this.#inDoubt?.number) {
        request.previousSession = this.#inDoubt.session;
      }
      request.sequence = this.#key;
      request.sequenceStart = this.#start && previous === 0n;
      request.sequenceEnd = options.end ?? false;
      return await this.#send(request, step);
    } catch (error) {
      if (isAlone && (isRefusal(error) || !(error instanceof TensorLeaseError))) {
        await undefined; // A loop that submits steps without waiting goes on first.
        this.#latest = this.#latest === number ? previous : this.#latest;
      }
      throw error;
    } finally {
      this.#stepsUnderWay--;
      step?.end?.();
      if (hasTurn) {
        this.#turn.put(null);
      }
    }
  }

  async #send<T>(request: pb.InferRequest, step: Step<T>): Promise<T> {
    const { keeper } = this.#model;
    this.#isAtRest = false;
    if (!this.#key.shared) {
      keeper.sequences.add(this.#holding);
    }
    try {
      const result = await step.send(request);
      this.#noteSent(request, true);
      this.#isAtRest = result instanceof Result;
      if (request.sequenceEnd) {
        keeper.sequences.delete(this.#holding);
      }
      return result;
    } catch (error) {
      if (isRefusal(error)) {
        this.#checkNotOver();
      } else if (request.session) {
        this.#noteSent(request, (error as TensorLeaseError).outcome !== "UNKNOWN");
      }
      throw error;
    } finally {
      if (!this.#session) {
        keeper.sequences.delete(this.#holding);
      }
    }
  }

  #noteSent(request: pb.InferRequest, hasRun: boolean): void {
    this.#session ??= this.#model.keeper.session;
    this.#lastRun = hasRun ? request.number : this.#lastRun;
    this.#inDoubt = hasRun ? undefined : { number: request.number, session: request.session };
    this.#isEnded = request.sequenceEnd;
  }

  #checkNotOver(): void {
    if (this.#isEnded) {
      throw hasEnded();
    }
    if (this.#session && this.#session !== this.#model.keeper.session && !this.#key.shared) {
      const message =
        "the daemon was stopped and started, which ended this sequence. Begin another";
      throw new TensorLeaseError("SEQUENCE_LOST", message);
    }
  }

  async #end(): Promise<void> {
    await new Promise((stepIsOver) => this.#turn.close(hasEnded(), stepIsOver));
    if (this.#model.keeper.sequences.delete(this.#holding)) {
      // The daemon ends it whatever the timeout.
      const timeoutUs = this.#isAtRest ? 0n : 1n;
      const request = { ...this.#holding, timeoutUs };
      const ending = this.#session?.tell(methods.endSequence, request);
      if (this.#isAtRest) {
        await ending;
      } else {
        ending?.catch(() => {});
      }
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
