import { type CallOptions, Deadline } from "./deadline.js";
import { mismatch } from "./errors.js";
import type { LeaseMemory } from "./lease-memory.js";
import { encodeRequest, type RequestOptions } from "./options.js";
import { type Destination, newMemory } from "./pending-request.js";
import type { Region } from "./region.js";
import type { Result } from "./result.js";
import {
  bytesOf,
  dataTypeOf,
  encodeInputs,
  type Inputs,
  isArrayOf,
  type TypedArray,
} from "./tensor.js";
import type { pb } from "./wire.js";

/** The options of one request on a lease. */
export interface LeaseInferOptions extends RequestOptions {
  /** Arrays to read outputs into, in place of new ones. Outputs that come inline ignore this. */
  into?: Record<string, TypedArray>;
  /** Outputs to leave in the lease, for code that reads it directly. Their `data` is empty. */
  leave?: readonly string[];
}

/** The room for one tensor, within a region. */
export interface Location {
  offset: number;
  byteSize: number;
  memory: "host" | "cuda";
  /** The region's file, for host memory. */
  path: string;
  /** The GPU's UUID. */
  device: string;
  /**
   * The 64 bytes of the region's `CUipcMemHandle`. Open each handle once, finish your work on the
   * memory before `infer`, and close the handle before the lease.
   */
  cudaHandle: Uint8Array;
  /** Why `memory: "auto"` gave host memory, if it did. */
  fallbackReason: string;
}

/**
 * The shared memory for one request to a model, to fill and run any number of times.
 *
 * It starts as zeros, and its calls run in order. After a timeout or an abort, Triton may still use
 * the memory, so `write` keeps a private copy of its inputs. The next `infer` waits for Triton,
 * within its own timeout, and copies them in.
 */
export class Lease {
  /** @internal */
  readonly memory: LeaseMemory;
  readonly #passOn: ((region: Region) => void) | undefined;

  /** @internal */
  constructor(memory: LeaseMemory, passOn?: (region: Region) => void) {
    this.memory = memory;
    this.#passOn = passOn;
  }

  /** @internal Makes a new lease fit to hand out. If that fails, it is closed. */
  async zeroed(deadline: Deadline): Promise<Lease> {
    try {
      await this.memory.zero(deadline);
      return this;
    } catch (error) {
      this.close();
      throw error;
    }
  }

  /** Where the tensors lie. One without room, which travels inline, is absent. */
  get layout(): { inputs: Record<string, Location>; outputs: Record<string, Location> } {
    const { inputs, outputs } = this.memory.plan.layout;
    return { inputs: this.#locations(inputs), outputs: this.#locations(outputs) };
  }

  /** Copies inputs in, in any shape that fits. Each stays as it is until it is next written. */
  async write(inputs: Inputs, options?: CallOptions): Promise<void> {
    await this.memory.write(encodeInputs(this.memory.plan.info, inputs), new Deadline(options));
  }

  /** Runs the model on what the lease holds, and copies the outputs out. */
  async infer(options: LeaseInferOptions = {}): Promise<Result> {
    return this.memory.infer(encodeRequest(options), new Deadline(options), destinationOf(options));
  }

  /** Waits until no request can touch the lease's memory, and all writes have been copied in. */
  async settle(options?: CallOptions): Promise<void> {
    await this.memory.settle(new Deadline(options));
  }

  /** Gives the lease back, to its pool if it came from one. A call that is running finishes. */
  close(): void {
    this.memory.close(this.#passOn);
  }

  [Symbol.dispose](): void {
    this.close();
  }

  #locations(tensors: pb.LayoutTensor[]): Record<string, Location> {
    const entries: [string, Location][] = [];
    const { region } = this.memory;
    for (const { name, slice } of tensors) {
      if (slice) {
        const { path, device, cudaIpcHandle, fallbackReason } = region.info;
        const room = { offset: Number(slice.offset), byteSize: Number(slice.byteSize) };
        const memory = region.isOnGpu ? "cuda" : "host";
        const cudaHandle = new Uint8Array(cudaIpcHandle);
        entries.push([name, { ...room, memory, path, device, cudaHandle, fallbackReason }]);
      }
    }
    return Object.fromEntries(entries);
  }
}

/** @internal */
export function destinationOf({ into = {}, leave = [] }: LeaseInferOptions): Destination {
  return (output, byteSize) => {
    if (leave.includes(output.name)) {
      return undefined;
    }
    if (!Object.hasOwn(into, output.name)) {
      return newMemory(output, byteSize);
    }
    const array = into[output.name];
    const datatype = dataTypeOf(output.datatype);
    if (!isArrayOf(datatype, array) || array.byteLength < byteSize) {
      throw mismatch(
        output.name,
        `is ${byteSize} bytes of ${datatype}, which its array in \`into\` cannot hold`,
      );
    }
    return bytesOf(array).subarray(0, byteSize);
  };
}
