// What a lease holds: with arrays that overlap, after another use, and after a timeout.

import assert from "node:assert/strict";
import { test } from "node:test";
import { abandon, gate, ints, open } from "./support.js";

async function goesOnAfterAnAbort(memory) {
  const lease = await (await open("slow")).lease({ memory });
  await abandon((options) => lease.infer(options));
  const INPUT0 = new Int32Array(4);
  for (const frame of [1, 2, 3]) {
    await lease.write({ INPUT0: INPUT0.fill(frame) });
    await assert.rejects(lease.infer({ timeout: 50 }), { reason: "TIMEOUT", outcome: "NOT_RUN" });
  }
  INPUT0.fill(99);
  gate.open();
  assert.deepEqual(ints(await lease.infer()), [3, 3, 3, 3]);
  lease.close();
}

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

test("a pool's GPU lease is zeros each time", async () => {
  const pool = await (await open("slow")).pool(1, { memory: "cuda" });
  await pool.use((lease) => lease.write({ INPUT0: Int32Array.of(1, 2, 3, 4) }));
  assert.deepEqual(ints(await pool.use((lease) => lease.infer())), [0, 0, 0, 0]);
});

test("writes after an abandoned request wait for the next", () => goesOnAfterAnAbort("host"));

test("writes to a GPU after an abandoned request wait too", () => goesOnAfterAnAbort("cuda"));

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
