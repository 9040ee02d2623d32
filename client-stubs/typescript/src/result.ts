import { mismatch, unknownTensor } from "./errors.js";
import { type DataOf, type DataType, decodeOutput, type Tensor } from "./tensor.js";
import type { pb } from "./wire.js";

/** The result of a request. The caller may keep its arrays. */
export class Result {
  readonly model: string;
  /** The version that ran. */
  readonly version: string;
  /** The request's `id`. */
  readonly id: string;
  /** By name. One that the model left out is absent. */
  readonly outputs: Record<string, Tensor>;
  /** From the model. Integers are `bigint`s. */
  readonly parameters: Record<string, boolean | bigint | number | string>;

  /** @internal `fetched` has the bytes of the outputs that did not come inline. */
  constructor(response: pb.InferResponse, fetched = new Map<string, Uint8Array>()) {
    this.model = response.model;
    this.version = response.version;
    this.id = response.id;
    this.outputs = Object.fromEntries(
      response.outputs.map((wire) => {
        // Inline bytes lie anywhere in the reply, so they are copied to be aligned.
        const bytes = fetched.get(wire.name) ?? new Uint8Array(wire.data ?? []);
        return [wire.name, decodeOutput(wire, bytes)];
      }),
    );
    this.parameters = Object.fromEntries(
      Object.entries(response.parameters).map(([name, wire]) => [
        name,
        wire.boolValue ?? wire.intValue ?? wire.doubleValue ?? wire.stringValue ?? "",
      ]),
    );
  }

  /** The elements of an output, which must be there and of this type. */
  output<Type extends DataType>(name: string, datatype: Type): DataOf<Type> {
    const tensor = Object.hasOwn(this.outputs, name) ? this.outputs[name] : undefined;
    if (!tensor) {
      throw unknownTensor("the result has no output", name, Object.keys(this.outputs));
    }
    if (tensor.datatype !== datatype) {
      throw mismatch(name, `is ${tensor.datatype}, not ${datatype}`);
    }
    return tensor.data as DataOf<Type>;
  }

  /** The elements of a BYTES output, read as UTF-8. */
  strings(name: string): string[] {
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    return this.output(name, "BYTES").map((bytes) => decoder.decode(bytes));
  }
}
