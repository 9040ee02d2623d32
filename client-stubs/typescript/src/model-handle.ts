import type { Deadline } from "./deadline.js";
import { isRefusal } from "./errors.js";
import type { SessionKeeper } from "./session-keeper.js";
import { methods, pb } from "./wire.js";

/** One version of a model, and what the daemon has said about it. */
export class ModelHandle {
  readonly keeper: SessionKeeper;
  readonly name: string;
  readonly version: string;
  /** The bytes that its outputs are likely to need, going by the last replies. */
  outputRoom = 0;
  #info = pb.ModelInfo.create();

  constructor(keeper: SessionKeeper, name: string, version: string) {
    this.keeper = keeper;
    this.name = name;
    this.version = version;
  }

  async describe(deadline: Deadline): Promise<{ info: pb.ModelInfo; configJson: string }> {
    const request = { model: this.name, version: this.version, timeoutUs: 0n };
    const { dispatcher } = this.keeper;
    const { model, configJson } = await dispatcher.ask(methods.describeModel, request, deadline);
    this.#info = model as pb.ModelInfo;
    return { info: this.#info, configJson };
  }

  /**
   * Makes an attempt with the last description, which gives bare arrays their types and shapes.
   * Makes a second if that description was out of date, or if an idle lease had been lost.
   */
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
}
