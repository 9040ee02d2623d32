import type { Deadline } from "./deadline.js";
import { TensorLeaseError } from "./errors.js";
import type { ModelHandle } from "./model-handle.js";
import { encodeLayout, type LayoutOptions } from "./options.js";
import { methods, type pb } from "./wire.js";

const MOST_PLANS = 1024;
const PLAN_LIFE_MILLISECONDS = 1000;

/** The layout of a model's lease, and the description of the model that it was worked out for. */
export interface LeasePlan {
  info: pb.ModelInfo;
  layout: pb.Layout;
  /** The layout's only part, since all of a lease's tensors have one placement. */
  part: pb.LayoutPart;
}

/** Remembers one model's layouts, so that a lease from the cache costs no call. */
export class LeasePlans {
  readonly model: ModelHandle;
  #trustedUntil = performance.now() + PLAN_LIFE_MILLISECONDS;
  /** By revision and spec. */
  readonly #layouts = new Map<string, pb.Layout>();

  /** The model must have just been described. */
  constructor(model: ModelHandle) {
    this.model = model;
  }

  /** Makes the next lease ask for the model's description. */
  forget(): void {
    this.#trustedUntil = 0;
  }

  /** Passes `use` a plan for the largest request that `options` allow. */
  async withPlan<T>(
    options: LayoutOptions,
    deadline: Deadline,
    use: (plan: LeasePlan) => Promise<T>,
  ): Promise<T> {
    // Errors would not reveal a reload: a caller whose inputs do not fit sends no request.
    if (performance.now() > this.#trustedUntil) {
      await this.model.describe(deadline);
      this.#trustedUntil = performance.now() + PLAN_LIFE_MILLISECONDS;
    }
    return this.model.withInfo(deadline, async (info) => {
      const layout = await this.#layOut(info, encodeLayout(options), deadline);
      return use({ info, layout, part: layout.parts[0] as pb.LayoutPart });
    });
  }

  async #layOut(info: pb.ModelInfo, spec: pb.LayoutSpec, deadline: Deadline): Promise<pb.Layout> {
    const key = JSON.stringify([info.revision, spec], (_, value) =>
      typeof value === "bigint" ? String(value) : value,
    );
    let layout = this.#layouts.get(key);
    if (!layout) {
      const { name, version, keeper } = this.model;
      const request = { layout: { ...spec, model: name, version }, timeoutUs: 0n };
      layout = (await keeper.dispatcher.ask(methods.planLayout, request, deadline)).layout;
      if (layout?.modelRevision !== info.revision) {
        const message = `model ${JSON.stringify(name)} has just been reloaded`;
        throw new TensorLeaseError("MODEL_CHANGED", message);
      }
      if (this.#layouts.size >= MOST_PLANS) {
        this.#layouts.clear();
      }
      this.#layouts.set(key, layout);
    }
    return layout;
  }
}
