import { type CallOptions, Deadline } from "./deadline.js";
import { Lease } from "./lease.js";
import { LeaseMemory } from "./lease-memory.js";
import { LeasePlans } from "./lease-plan.js";
import type { ModelHandle } from "./model-handle.js";
import { encodeRequest, type InferOptions, type LayoutOptions } from "./options.js";
import { Pool } from "./pool.js";
import { inferPlain, streamPlain } from "./request-builder.js";
import type { Result } from "./result.js";
import { Sequence, type SequenceOptions } from "./sequence.js";
import { cancellable } from "./stream.js";
import { type DataType, dataTypeOf, type Inputs } from "./tensor.js";
import type { pb } from "./wire.js";

/** An input or an output of a model. */
export interface TensorSpec {
  name: string;
  datatype: DataType;
  /** With the batch dimension. Open dimensions are -1. */
  shape: number[];
  optional: boolean;
  isShapeTensor: boolean;
}

/** A loaded model. */
export interface ModelInfo {
  name: string;
  /** Those that are loaded. */
  versions: string[];
  platform: string;
  inputs: TensorSpec[];
  outputs: TensorSpec[];
  /** 0 if the model does not batch. */
  maxBatchSize: number;
  /** Whether it returns a stream of responses. If so, use `stream`. */
  decoupled: boolean;
  /** It takes only steps of a `sequence`. */
  stateful: boolean;
  /** Its whole configuration. */
  config: Record<string, unknown>;
}

/** A model in Triton. Keep it, since it caches the model's description. */
export class Model {
  readonly #handle: ModelHandle;
  readonly #plans: LeasePlans;

  /** @internal */
  constructor(handle: ModelHandle) {
    this.#handle = handle;
    this.#plans = new LeasePlans(handle);
  }

  /** The model as it is now. */
  async describe(options?: CallOptions): Promise<ModelInfo> {
    const { info, configJson } = await this.#handle.describe(new Deadline(options));
    const { name, platform, maxBatchSize, decoupled, stateful } = info;
    return {
      name,
      versions: [...info.versions],
      platform,
      inputs: info.inputs.map(tensorSpec),
      outputs: info.outputs.map(tensorSpec),
      maxBatchSize,
      decoupled,
      stateful,
      config: JSON.parse(configJson),
    };
  }

  /**
   * Runs the model once. Inputs of over 4,096 bytes in total are copied to a cached lease. Large
   * outputs use it too, once a response has shown their size. If there is no room, inputs of up to
   * 63 MiB go in the request, and larger ones wait for the leases of this client's earlier requests.
   */
  async infer(inputs: Inputs, options: InferOptions = {}): Promise<Result> {
    const deadline = new Deadline(options);
    return inferPlain(this.#handle, { inputs, request: encodeRequest(options), options, deadline });
  }

  /**
   * Runs a decoupled model, and iterates over its responses. The request is sent when the loop
   * begins. Leaving the loop, calling the iterator's `return` or aborting stops the model.
   * `timeout` covers the whole stream.
   */
  stream(inputs: Inputs, options: InferOptions = {}): AsyncGenerator<Result, void> {
    return cancellable(options, (deadline) =>
      streamPlain(this.#handle, { inputs, request: encodeRequest(options), options, deadline }),
    );
  }

  /** Leases zeroed memory for the largest request that will be made, to fill and run many times. */
  async lease(options: LayoutOptions & CallOptions = {}): Promise<Lease> {
    const plans = this.#plans;
    const deadline = new Deadline(options);
    const memory = await plans.withPlan(options, deadline, (plan) =>
      LeaseMemory.take(plans, plan, options, deadline),
    );
    return new Lease(memory).zeroed(deadline);
  }

  /** Leases `size` layouts for concurrent callers to acquire. */
  async pool(size: number, options: LayoutOptions & CallOptions = {}): Promise<Pool> {
    return Pool.fill(this.#plans, size, options, new Deadline(options));
  }

  /** A new sequence of requests to a stateful model, which its first step starts. */
  sequence(options: SequenceOptions = {}): Sequence {
    return new Sequence(this.#handle, options);
  }
}

function tensorSpec(wire: pb.TensorSpec): TensorSpec {
  return { ...wire, datatype: dataTypeOf(wire.datatype), shape: wire.shape.map(Number) };
}
