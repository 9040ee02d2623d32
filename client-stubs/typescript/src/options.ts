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
  /** W3C trace context, passed to Triton. */
  traceparent?: string;
  tracestate?: string;
}

/** What a lease must hold, and where. */
export interface LayoutOptions {
  /**
   * The largest shapes, where the model leaves a dimension open. Naming an optional input includes
   * it. An output needs no bound, but without one it costs another copy.
   */
  shapes?: Record<string, readonly number[]>;
  /** Room for an output, or for strings: 4 bytes for each, plus its length. */
  byteSizes?: Record<string, number>;
  /** Asks for only these outputs. */
  outputs?: readonly string[];
  /** Replaces an output by that many top classes, as strings `"score:index:label"`. */
  classification?: Record<string, number>;
  /** `"auto"` is `"cuda"` where that can be shared, and else the default, `"host"`. */
  memory?: "host" | "cuda" | "auto";
  /** The GPU's UUID. By default the first. */
  device?: string;
  /** Milliseconds to queue for if there is no room, rather than fail at once. */
  waitForRoom?: number;
}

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
  const parameters = Object.entries(options.parameters ?? {});
  request.parameters = Object.fromEntries(
    parameters.map(([name, value]) => [name, encodeParameter(name, value)]),
  );
  return request;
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

/** The spec of a layout, but for its model. `ofOutputs` says whose the bounds are. */
export function encodeLayout(options: LayoutOptions, ofOutputs: boolean): pb.LayoutSpec {
  const memory = MEMORY_KINDS.get(options.memory ?? "host");
  if (memory === undefined) {
    throw invalid(`memory must be "host", "cuda" or "auto", not ${JSON.stringify(options.memory)}`);
  }
  const placement = { memory, device: options.device ?? "" };
  const spec = pb.LayoutSpec.create({ outputs: [...(options.outputs ?? [])], placement });
  for (const [name, shape] of Object.entries(options.shapes ?? {})) {
    boundOf(spec, name, ofOutputs).shape = shape.map((size) =>
      whole(`a dimension of ${name}`, size),
    );
  }
  for (const [name, size] of Object.entries(options.byteSizes ?? {})) {
    boundOf(spec, name, ofOutputs).byteSize = whole(`the byte size of ${name}`, size);
  }
  for (const name of Object.keys(options.classification ?? {})) {
    boundOf(spec, name, true).sendInline = true;
  }
  return spec;
}

/** A tensor's bound in a spec, which is added if it has none. */
export function boundOf(spec: pb.LayoutSpec, name: string, isOutput: boolean): pb.TensorBound {
  let bound = spec.tensors.find((each) => each.name === name && each.isOutput === isOutput);
  if (!bound) {
    bound = pb.TensorBound.create({ name, isOutput });
    spec.tensors.push(bound);
  }
  return bound;
}
