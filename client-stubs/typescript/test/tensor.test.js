import assert from "node:assert/strict";
import { test } from "node:test";
import { runInNewContext } from "node:vm";
import { DataType } from "tensorlease/v1";
import { encodeRequest } from "../dist/options.js";
import { decodeOutput, encodeInput } from "../dist/tensor.js";

function spec(datatype, ...shape) {
  return { name: "X", datatype: DataType[`DATA_TYPE_${datatype}`], shape: shape.map(BigInt) };
}

test("an array takes the model's shape if that has at most one open dimension", () => {
  assert.deepEqual(encodeInput(spec("FP32", -1, 3), new Float32Array(6)).shape, [2n, 3n]);
  assert.throws(() => encodeInput(spec("FP32", -1, -1), new Float32Array(6)), /say which/);
});

test("a part of an array, or one of another realm, gives its own bytes", () => {
  const part = runInNewContext("new Uint16Array([1, 2, 3])").subarray(1, 2);
  assert.deepEqual([...encodeInput(spec("FP16", -1), part).bytes], [2, 0]);
});

test("raw bytes pass for another type only if that is named", () => {
  const data = Buffer.alloc(8);
  assert.deepEqual(encodeInput(spec("INT32", -1), { data, datatype: "INT32" }).shape, [2n]);
  assert.throws(() => encodeInput(spec("INT32", -1), data), /must be Int32Array, not Buffer/);
});

test("an input that does not fit is refused by name", () => {
  const data = new Int32Array(4);
  const cases = [
    [[1, 2, 3, 4], /must be Int32Array, not Array/],
    [null, /must be Int32Array, not undefined/],
    [{ data, datatype: "FP32" }, /is FP32, but the model takes INT32/],
    [{ data, shape: [5] }, /has 4 elements/],
    [{ data, shape: [-2, -2] }, /do not make the shape/],
    [{ data, shape: [0.5, 8] }, /do not make the shape/],
  ];
  for (const [input, message] of cases) {
    const expected = { reason: "TENSOR_MISMATCH", tensor: "X", message };
    assert.throws(() => encodeInput(spec("INT32", -1), input), expected);
  }
});

test("strings survive, and damage is noticed", () => {
  const strings = spec("BYTES", -1);
  const { bytes } = encodeInput(strings, ["", "é\0", Uint8Array.of(255)]);
  const decoded = decodeOutput(strings, bytes).data.map((each) => [...each]);
  assert.deepEqual(decoded, [[], [195, 169, 0], [255]]);
  for (const length of [2, bytes.length - 1]) {
    assert.throws(() => decodeOutput(strings, bytes.subarray(0, length)), /ends within a string/);
  }
});

test("parameters keep their types", () => {
  const parameters = { a: 1, b: 1.5, c: { double: 1 }, d: 2n ** 62n };
  assert.deepEqual(encodeRequest({ parameters }).parameters, {
    a: { intValue: 1n },
    b: { doubleValue: 1.5 },
    c: { doubleValue: 1 },
    d: { intValue: 2n ** 62n },
  });
  assert.throws(() => encodeRequest({ parameters: { e: null } }), { reason: "INVALID_REQUEST" });
  assert.throws(() => encodeRequest({ priority: -1 }), { reason: "INVALID_REQUEST" });
});
