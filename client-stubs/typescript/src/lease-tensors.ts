import { mismatch } from "./errors.js";
import type { LeasePlan } from "./lease-plan.js";
import { encodeOutput, type LayoutOptions } from "./options.js";
import { dataTypeOf, type Encoded } from "./tensor.js";
import { pb } from "./wire.js";

/** The tensors of a lease's next request. At first every input has its largest shape. */
export class LeaseTensors {
  readonly #plan: LeasePlan;
  readonly #leaseId: bigint;
  readonly #split: boolean;
  readonly #inputs = new Map<string, pb.Tensor>();
  readonly #outputs: pb.RequestedOutput[];

  constructor(plan: LeasePlan, leaseId: bigint, options: LayoutOptions) {
    this.#plan = plan;
    this.#leaseId = leaseId;
    this.#split = options.split ?? false;
    this.#outputs = plan.layout.outputs.map((room) => ({
      ...encodeOutput(room.name, options),
      slice: this.#sliceOf(room),
    }));
    for (const room of plan.layout.inputs) {
      if (room.slice && room.datatype !== pb.DataType.DATA_TYPE_BYTES) {
        this.setInput(room, { ...room, bytes: new Uint8Array() });
      }
    }
  }

  /** The room of an input, which must fit it. */
  roomFor({ name, datatype, shape, bytes }: Encoded): pb.LayoutTensor {
    const room = this.#plan.layout.inputs.find((each) => each.name === name);
    if (!room) {
      throw mismatch(
        name,
        "is not in this lease: name an optional input in `shapes` to include it",
      );
    }
    if (datatype !== room.datatype) {
      throw mismatch(
        name,
        `is ${dataTypeOf(datatype)}, but the model takes ${dataTypeOf(room.datatype)}`,
      );
    }
    if (room.slice && bytes.length > room.slice.byteSize) {
      const need = `of shape [${shape.join(", ")}] needs ${bytes.length} bytes`;
      const advice = this.#adviceFor(shape);
      throw mismatch(name, `${need}, but the lease has room for ${room.slice.byteSize}. ${advice}`);
    }
    return room;
  }

  /** Notes an input's shape, and its bytes if they travel inline. */
  setInput(room: pb.LayoutTensor, { name, datatype, shape, bytes }: Encoded): void {
    const content = room.slice ? { slice: this.#sliceOf(room) } : { data: new Uint8Array(bytes) };
    this.#inputs.set(name, { name, datatype, shape, ...content });
  }

  complete(request: pb.InferRequest): void {
    request.modelRevision = this.#plan.layout.modelRevision;
    request.inputs = [...this.#inputs.values()];
    request.outputs = this.#outputs;
    request.split ||= this.#split;
  }

  #adviceFor([rows = 0n]: bigint[]): string {
    const { maxBatchSize, stateful, decoupled } = this.#plan.info;
    const most = stateful ? Math.min(maxBatchSize, 1) : maxBatchSize;
    const advice = "Lease with larger `shapes` or `byteSizes`";
    if (this.#split || most === 0 || rows <= most) {
      return advice;
    }
    return stateful || decoupled
      ? `The model takes a batch of at most ${most}`
      : `${advice}, and with \`split: true\`, since the model's max_batch_size is ${most}`;
  }

  #sliceOf({ slice }: pb.LayoutTensor): pb.Slice | undefined {
    return slice && { ...slice, leaseId: this.#leaseId };
  }
}
