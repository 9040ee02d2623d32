// What a lease holds: with arrays that overlap, and after a timeout.

import assert from "node:assert/strict";
import { test } from "node:test";
import { abandon, gate, ints, open } from "./support.js";

test("one array can hold both inputs and take both outputs", async () => {
  const lease = await (await open("simple")).lease();
  const both = new Int32Array(32).fill(10, 0, 16).fill(3, 16);
  const [low, high] = [both.subarray(0, 16), both.subarray(16)];
  for (const expected of [
    [7, 13],
    [-6, 20],
  ]) {
    await lease.write({ INPUT0: low, INPUT1: high });
    await lease.infer({ into: { OUTPUT0: high, OUTPUT1: low } });
    assert.deepEqual([low[15], high[15]], expected);
  }
});

test("an array that is written after an abandoned request is copied", async () => {
  const lease = await (await open("slow")).lease();
  await abandon((options) => lease.infer(options));
  const INPUT0 = new Int32Array(4).fill(3);
  await lease.write({ INPUT0 });
  INPUT0.fill(99);
  gate.open();
  assert.deepEqual(ints(await lease.infer()), [3, 3, 3, 3]);
});

test("callers who share a lease and abort leave it usable", async () => {
  const lease = await (await open("slow")).lease();
  const calls = Array.from({ length: 60 }, async (_, index) => {
    const options = index % 2 ? { signal: AbortSignal.timeout(index) } : {};
    lease.write({ INPUT0: new Int32Array(4).fill(index) });
    try {
      assert.equal(ints(await lease.infer(options))[0], index);
    } catch (error) {
      assert.deepEqual([error.reason, index % 2], ["TIMEOUT", 1]);
    }
  });
  await Promise.all(calls);
});
