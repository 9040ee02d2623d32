/** Tensors as JavaScript has them, and as bytes. */

import { mismatch, unknownTensor } from "./errors.js";
import { pb } from "./wire.js";

const ARRAYS = {
  BOOL: Uint8Array,
  UINT8: Uint8Array,
  UINT16: Uint16Array,
  UINT32: Uint32Array,
  UINT64: BigUint64Array,
  INT8: Int8Array,
  INT16: Int16Array,
  INT32: Int32Array,
  INT64: BigInt64Array,
  FP16: Uint16Array,
  BF16: Uint16Array,
  FP32: Float32Array,
  FP64: Float64Array,
};
const PREFIX_BYTES = 4;

/** Triton's name for the type of a tensor's elements. */
export type DataType = keyof typeof ARRAYS | "BYTES";

/** The array of each type. FP16 and BF16 elements are their bits; BYTES elements are strings. */
export type DataOf<Type extends DataType> = Type extends keyof typeof ARRAYS
  ? InstanceType<(typeof ARRAYS)[Type]>
  : Uint8Array[];

export type TypedArray = (typeof ARRAYS)[keyof typeof ARRAYS]["prototype"] | Uint8ClampedArray;

/** An output: its elements are row-major, and `datatype` tells which array holds them. */
export type Tensor<Type extends DataType = DataType> = {
  [Each in Type]: { datatype: Each; shape: number[]; data: DataOf<Each> };
}[Type];

/** The array of the model's type, or for BYTES a list of strings. Nothing is converted. */
export type InputData = TypedArray | readonly (string | Uint8Array)[];

/**
 * An input. It needs a `shape` only if the model's has more than one open dimension. With a
 * `datatype`, `data` may also be a `Uint8Array` of the raw bytes.
 */
export type Input = InputData | { data: InputData; shape?: readonly number[]; datatype?: DataType };

/** Inputs by name. Do not change their arrays until the call's promise has settled. */
export type Inputs = Record<string, Input>;

/** An input that has been checked. `bytes` shares the caller's memory. */
export interface Encoded {
  name: string;
  datatype: pb.DataType;
  shape: bigint[];
  bytes: Uint8Array;
}

type InputSpec = Pick<pb.TensorSpec, "name" | "datatype" | "shape">;

export function dataTypeOf(wire: pb.DataType): DataType {
  return pb.DataType[wire].slice("DATA_TYPE_".length) as DataType;
}

export function bytesOf(array: ArrayBufferView): Uint8Array {
  return new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
}

/** `info` is used only for inputs that lack a type or a shape. The daemon judges the others. */
export function encodeInputs(info: pb.ModelInfo, inputs: Inputs): Encoded[] {
  return Object.entries(inputs).map(([name, input]) => {
    const spec = ownSpec(name, input) ?? info.inputs.find((each) => each.name === name);
    if (!spec) {
      const known = info.inputs.map((each) => each.name);
      throw unknownTensor(`model ${JSON.stringify(info.name)} has no input`, name, known);
    }
    return encodeInput(spec, input);
  });
}

function ownSpec(name: string, input: Input): InputSpec | undefined {
  const { datatype, shape } = (input ?? {}) as Exclude<Input, InputData>;
  const wire = datatype && shape && pb.DataType[`DATA_TYPE_${datatype}`];
  return wire ? { name, datatype: wire, shape: [] } : undefined;
}

export function encodeInput(spec: InputSpec, input: Input): Encoded {
  const wanted = dataTypeOf(spec.datatype);
  const isBare = ArrayBuffer.isView(input) || Array.isArray(input);
  const { data, shape, datatype } = (isBare ? { data: input } : { ...input }) as Exclude<
    Input,
    InputData
  >;
  if (datatype && datatype !== wanted) {
    throw mismatch(spec.name, `is ${datatype}, but the model takes ${wanted}`);
  }
  const bytes =
    wanted === "BYTES"
      ? encodeStrings(spec.name, data)
      : viewNumbers(spec.name, wanted, data, !!datatype);
  const count = wanted === "BYTES" ? data.length : bytes.length / ARRAYS[wanted].BYTES_PER_ELEMENT;
  const dimensions = shape ?? guessShape(spec, count);
  const isSound = dimensions.every((size) => Number.isSafeInteger(size) && size >= 0);
  if (!isSound || product(dimensions) !== count) {
    throw mismatch(
      spec.name,
      `has ${count} elements, which do not make the shape [${dimensions.join(", ")}]`,
    );
  }
  return { name: spec.name, datatype: spec.datatype, shape: dimensions.map(BigInt), bytes };
}

/** `bytes` must be aligned for the type. The tensor shares their memory. */
export function decodeOutput(wire: pb.Tensor, bytes: Uint8Array): Tensor {
  const datatype = dataTypeOf(wire.datatype);
  const shape = wire.shape.map(Number);
  if (datatype === "BYTES") {
    return { datatype, shape, data: decodeStrings(wire.name, bytes) };
  }
  const Elements = ARRAYS[datatype];
  const count = bytes.length / Elements.BYTES_PER_ELEMENT;
  const data = new Elements(bytes.buffer as ArrayBuffer, bytes.byteOffset, count);
  return { datatype, shape, data } as Tensor;
}

export function isArrayOf(datatype: DataType, data: unknown): data is TypedArray {
  // By name, since `instanceof` fails for arrays of another realm, such as Jest's.
  const kind = ArrayBuffer.isView(data) && (data as TypedArray)[Symbol.toStringTag];
  const wanted = datatype === "BYTES" ? "Uint8Array" : ARRAYS[datatype].name;
  return (kind === "Uint8ClampedArray" ? "Uint8Array" : kind) === wanted;
}

function viewNumbers(
  name: string,
  wanted: keyof typeof ARRAYS,
  data: unknown,
  mayBeRaw: boolean,
): Uint8Array {
  if (isArrayOf(wanted, data) || (mayBeRaw && isArrayOf("UINT8", data))) {
    return bytesOf(data);
  }
  const given = data?.constructor?.name ?? String(data);
  throw mismatch(name, `is ${wanted}, so its data must be ${ARRAYS[wanted].name}, not ${given}`);
}

function guessShape(spec: InputSpec, count: number): number[] {
  const shape = spec.shape.map(Number);
  const fixed = shape.filter((size) => size >= 0);
  if (shape.length - fixed.length > 1) {
    throw mismatch(
      spec.name,
      `is [${shape.join(", ")}] in the model: say which with { data, shape }`,
    );
  }
  return shape.map((size) => (size >= 0 ? size : Math.floor(count / (product(fixed) || 1))));
}

function product(shape: readonly number[]): number {
  return shape.reduce((total, size) => total * size, 1);
}

function encodeStrings(name: string, data: unknown): Uint8Array {
  const isString = (value: unknown) => typeof value === "string" || isArrayOf("UINT8", value);
  if (!Array.isArray(data) || !Array.from(data).every(isString)) {
    throw mismatch(name, "is BYTES, so its data must be an Array of strings or Uint8Arrays");
  }
  const pieces = data.flatMap((value: string | Uint8Array) => {
    const bytes = typeof value === "string" ? Buffer.from(value) : bytesOf(value);
    const prefix = Buffer.allocUnsafe(PREFIX_BYTES);
    prefix.writeUInt32LE(bytes.length);
    return [prefix, bytes];
  });
  return Buffer.concat(pieces);
}

function decodeStrings(name: string, bytes: Uint8Array): Uint8Array[] {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const values = [];
  for (let end = 0; end < bytes.length; ) {
    const start = end + PREFIX_BYTES;
    end = start + (start <= bytes.length ? view.getUint32(end, true) : 0);
    if (end > bytes.length) {
      throw mismatch(name, "ends within a string");
    }
    values.push(bytes.subarray(start, end));
  }
  return values;
}
