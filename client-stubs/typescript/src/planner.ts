import type { Deadline } from "./deadline.js";
import { isRefusal, mismatch, TensorLeaseError, unknownTensor } from "./errors.js";
import type { Link } from "./link.js";
import { boundOf, encodeLayout, type LayoutOptions } from "./options.js";
import { sizeClass } from "./stock.js";
import { type Encoded, encodeInput, type Inputs } from "./tensor.js";
import { methods, pb } from "./wire.js";

const MOST_PLANS = 1024;
/** The size up to which a whole request is not worth a lease. */
const MOST_INLINE_BYTES = 4096n;
const TRUSTED_MILLISECONDS = 1000;

/** A layout, and the description of the model that it was worked out for. */
export interface Plan {
  info: pb.ModelInfo;
  layout: pb.Layout;
}

/** Checks inputs against a model's description. */
export function encodeInputs(info: pb.ModelInfo, inputs: Inputs): Map<string, Encoded> {
  const encoded = new Map<string, Encoded>();
  for (const [name, input] of Object.entries(inputs)) {
    const spec = info.inputs.find((each) => each.name === name);
    if (!spec) {
      const known = info.inputs.map((each) => each.name);
      throw unknownTensor(`model ${JSON.stringify(info.name)} has no input`, name, known);
    }
    encoded.set(name, encodeInput(spec, input));
  }
  return encoded;
}

/** Remembers one model's description and layouts, so as not to ask for them each time. */
export class Planner {
  readonly link: Link;
  readonly model: string;
  readonly version: string;
  #info = pb.ModelInfo.create();
  #trustedUntil = 0;
  /** By revision and spec. */
  readonly #layouts = new Map<string, pb.Layout>();

  constructor(link: Link, model: string, version: string) {
    this.link = link;
    this.model = model;
    this.version = version;
  }

  async describe(deadline: Deadline): Promise<{ info: pb.ModelInfo; configJson: string }> {
    const request = { model: this.model, version: this.version, timeoutUs: 0n };
    const { model, configJson } = await this.link.ask(methods.describeModel, request, deadline);
    this.#info = model as pb.ModelInfo;
    this.#trustedUntil = performance.now() + TRUSTED_MILLISECONDS;
    return { info: this.#info, configJson };
  }

  /** Makes the next lease ask for the model's description. */
  distrust(): void {
    this.#trustedUntil = 0;
  }

  /** Makes an attempt, and a second if the first failed for what we had remembered. */
  async withInfo<T>(deadline: Deadline, attempt: (info: pb.ModelInfo) => Promise<T>): Promise<T> {
    const used = this.#info;
    try {
      return await attempt(used);
    } catch (error) {
      const wasStale = isRefusal(error, "MODEL_CHANGED", "LEASE_LOST");
      if (!wasStale && !isRefusal(error, "TENSOR_UNKNOWN", "TENSOR_MISMATCH")) {
        throw error;
      }
      const { info } = await this.describe(deadline);
      if (!wasStale && info.revision === used.revision) {
        throw error;
      }
      return attempt(info);
    }
  }

  /** Passes `use` a plan for the largest request that `options` allow. */
  async withPlan<T>(
    options: LayoutOptions,
    deadline: Deadline,
    use: (plan: Plan) => Promise<T>,
  ): Promise<T> {
    // A caller who finds a lease unfit sends nothing, so no error would tell us of a reload.
    if (performance.now() > this.#trustedUntil) {
      await this.describe(deadline);
    }
    return this.withInfo(deadline, async (info) =>
      use(await this.#plan(info, encodeLayout(options, false), deadline)),
    );
  }

  /** A plan for these very inputs, so the bounds in `options` are those of outputs. */
  async planFor(
    info: pb.ModelInfo,
    inputs: Map<string, Encoded>,
    options: LayoutOptions & { streamed: boolean },
    deadline: Deadline,
  ): Promise<Plan> {
    const spec = encodeLayout(options, true);
    for (const { name } of options.streamed ? info.outputs : []) {
      if (spec.outputs.length === 0 || spec.outputs.includes(name)) {
        boundOf(spec, name, true).sendInline = true;
      }
    }
    for (const input of info.inputs) {
      const given = inputs.get(input.name);
      if (given) {
        Object.assign(boundOf(spec, input.name, false), boundFor(info, input, given));
      } else if (!input.optional) {
        throw mismatch(input.name, `is missing: model ${JSON.stringify(info.name)} requires it`);
      }
    }
    const plan = await this.#plan(info, spec, deadline);
    const isBounded = options.shapes || options.byteSizes || options.memory;
    const isTiny = plan.layout.parts.every((part) => part.byteSize <= MOST_INLINE_BYTES);
    return isTiny && !isBounded ? { info, layout: withoutRoom(plan.layout) } : plan;
  }

  async #plan(info: pb.ModelInfo, bounds: pb.LayoutSpec, deadline: Deadline): Promise<Plan> {
    const key = JSON.stringify([info.revision, bounds], (_, value) =>
      typeof value === "bigint" ? String(value) : value,
    );
    let layout = this.#layouts.get(key);
    if (!layout) {
      const request = {
        layout: { ...bounds, model: this.model, version: this.version },
        timeoutUs: 0n,
      };
      layout = (await this.link.ask(methods.planLayout, request, deadline)).layout;
      if (layout?.modelRevision !== info.revision) {
        const message = `model ${JSON.stringify(this.model)} has just been reloaded`;
        throw new TensorLeaseError("MODEL_CHANGED", message);
      }
      if (this.#layouts.size >= MOST_PLANS) {
        this.#layouts.clear();
      }
      this.#layouts.set(key, layout);
    }
    return { info, layout };
  }
}

/** Goes by batch size and size class, so that shapes that vary share a few layouts. */
function boundFor(
  info: pb.ModelInfo,
  spec: pb.TensorSpec,
  input: Encoded,
): Partial<pb.TensorBound> {
  const batchAxes = info.maxBatchSize > 0 && !spec.isShapeTensor ? 1 : 0;
  const isOpen = (axis: number) => axis >= batchAxes && spec.shape[axis] === -1n;
  if (
    spec.datatype !== pb.DataType.DATA_TYPE_BYTES &&
    !input.shape.some((_, axis) => isOpen(axis))
  ) {
    return { shape: input.shape };
  }
  return {
    shape: input.shape.map((size, axis) => (isOpen(axis) && size > 1n ? 1n : size)),
    byteSize: BigInt(sizeClass(Math.max(input.bytes.length, 256))),
  };
}

function withoutRoom(layout: pb.Layout): pb.Layout {
  const inline = (tensor: pb.LayoutTensor) => ({ ...tensor, slice: undefined });
  return {
    ...layout,
    parts: [],
    inputs: layout.inputs.map(inline),
    outputs: layout.outputs.map(inline),
  };
}
