import type { CallOptions } from "./deadline.js";
import { invalid } from "./errors.js";
import { pb } from "./wire.js";

/** A whole `number` goes as an integer. To send one as a double, write `{ double: 1 }`. */
export type Parameter = boolean | number | bigint | string | { double: number };

/** The options of one request. */
export interface RequestOptions extends CallOptions {
  /** Triton's request id, for its logs and traces. The result echoes it. */
  id?: string;
  /** Triton's priority level. 1 is the highest. */
  priority?: number;
  /** The most milliseconds in the daemon's queue, and in Triton's if the model allows. */
  queueTimeout?: number;
  /** For the model. */
  parameters?: Record<string, Parameter>;
  /** Sent to Triton as HTTP or gRPC headers. */
  headers?: Record<string, string>;
  /**
   * Allows any number of rows, which must be independent of each other. The daemon sends them in
   * batches of the model's `max_batch_size`, and joins the outputs in order. An empty batch returns
   * empty outputs.
   */
  split?: boolean;
  /** W3C trace context, passed to Triton. */
  traceparent?: string;
  tracestate?: string;
}

/** What a lease must hold, and where. */
export interface LayoutOptions {
  /**
   * The largest shapes of tensors that have variable dimensions. Naming an optional input includes
   * it. An output of variable size is copied once more unless it has such a bound.
   */
  shapes?: Record<string, readonly number[]>;
  /** The room in bytes for an output, or for strings. Each string takes its length plus 4. */
  byteSizes?: Record<string, number>;
  /** Asks for only these outputs. */
  outputs?: readonly string[];
  /** Replaces an output by that many top classes, as strings `"score:index:label"`. */
  classification?: Record<string, number>;
  /** `"auto"` is `"cuda"` where that can be shared, and else the default, `"host"`. */
  memory?: "host" | "cuda" | "auto";
  /** The GPU's UUID. By default the first. */
  device?: string;
  /** How many milliseconds to wait for free memory, instead of failing at once. */
  waitForRoom?: number;
  /** Allows more rows than the model's `max_batch_size`, or none, and splits every request. */
  split?: boolean;
}

/**
 * The options of a request on plain arrays. It needs no bounds and uses host memory, so `shapes`,
 * `byteSizes`, `memory` and `device` have no effect on it.
 */
export interface InferOptions extends RequestOptions, LayoutOptions {}

const MEMORY_KINDS = new Map([
  ["host", pb.MemoryKind.MEMORY_KIND_HOST],
  ["cuda", pb.MemoryKind.MEMORY_KIND_CUDA],
  ["auto", pb.MemoryKind.MEMORY_KIND_AUTO],
]);

export function whole(what: string, value: number | bigint): bigint {
  if ((typeof value !== "bigint" && !Number.isSafeInteger(value)) || value < 0) {
    throw invalid(`${what} must be a whole number from 0 up, not ${String(value)}`);
  }
  return BigInt(value);
}

/** Milliseconds as the wire has them, where 0 means no limit. */
export function micros(what: string, milliseconds = Infinity): bigint {
  if (milliseconds === Infinity) {
    return 0n;
  }
  return whole(`${what}, in microseconds,`, Math.ceil(milliseconds * 1000)) || 1n;
}

/** A request with these options and nothing else. */
export function encodeRequest(options: RequestOptions): pb.InferRequest {
  const request = pb.InferRequest.create();
  request.id = options.id ?? "";
  request.priority = whole("priority", options.priority ?? 0);
  request.queueTimeoutUs = micros("queueTimeout", options.queueTimeout);
  request.traceparent = options.traceparent ?? "";
  request.tracestate = options.tracestate ?? "";
  request.split = options.split ?? false;
  request.headers = encodeHeaders(options.headers ?? {});
  const parameters = Object.entries(options.parameters ?? {});
  request.parameters = Object.fromEntries(
    parameters.map(([name, value]) => [name, encodeParameter(name, value)]),
  );
  return request;
}

function encodeHeaders(headers: Record<string, string>): Record<string, string> {
  for (const [name, value] of Object.entries(headers)) {
    if (typeof value !== "string") {
      throw invalid(`header ${JSON.stringify(name)} must be a string, not ${String(value)}`);
    }
  }
  return { ...headers };
}

function encodeParameter(name: string, value: Parameter): pb.Parameter {
  switch (typeof value) {
    case "boolean":
      return { boolValue: value };
    case "string":
      return { stringValue: value };
    case "bigint":
      return { intValue: value };
    case "number":
      return Number.isSafeInteger(value) ? { intValue: BigInt(value) } : { doubleValue: value };
  }
  if (typeof value?.double !== "number") {
    throw invalid(`parameter ${JSON.stringify(name)} must be a boolean, a number or a string`);
  }
  return { doubleValue: value.double };
}

/** An output to ask for, with no slice. */
export function encodeOutput(name: string, options: LayoutOptions): pb.RequestedOutput {
  const { classification = {} } = options;
  const count = Object.hasOwn(classification, name) ? classification[name] : undefined;
  return {
    name,
    slice: undefined,
    classification: Number(whole("a number of classes", count ?? 0)),
  };
}

/** The spec of a layout, but for its model. */
export function encodeLayout(options: LayoutOptions): pb.LayoutSpec {
  const memory = MEMORY_KINDS.get(options.memory ?? "host");
  if (memory === undefined) {
    throw invalid(`memory must be "host", "cuda" or "auto", not ${JSON.stringify(options.memory)}`);
  }
  const placement = { memory, device: options.device ?? "" };
  const outputs = [...(options.outputs ?? [])];
  const spec = pb.LayoutSpec.create({ outputs, placement, split: options.split });
  for (const [name, shape] of Object.entries(options.shapes ?? {})) {
    boundOf(spec, name, false).shape = shape.map((size) => whole(`a dimension of ${name}`, size));
  }
  for (const [name, size] of Object.entries(options.byteSizes ?? {})) {
    boundOf(spec, name, false).byteSize = whole(`the byte size of ${name}`, size);
  }
  for (const name of Object.keys(options.classification ?? {})) {
    boundOf(spec, name, true).sendInline = true;
  }
  return spec;
}

/** A tensor's bound in a spec, which is added if it has none. */
function boundOf(spec: pb.LayoutSpec, name: string, isOutput: boolean): pb.TensorBound {
  let bound = spec.tensors.find((each) => each.name === name && each.isOutput === isOutput);
  if (!bound) {
    bound = pb.TensorBound.create({ name, isOutput });
    spec.tensors.push(bound);
  }
  return bound;
}
