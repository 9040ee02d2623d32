// No step is skipped, and nothing waits for ever: not for a step, a reader or a full connection.

import assert from "node:assert/strict";
import { Readable } from "node:stream";
import { test } from "node:test";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { connect } from "tensorlease";
import { abandon, gate, ints, open, session, status, until } from "./support.js";

const TOO_MANY_CALLS = 4200;
const ONE = { INPUT0: Int32Array.of(1) };
const ENDLESS = { COUNT: Int32Array.of(-1) };
const MISSED = { reason: "SEQUENCE_STEP_MISSED", outcome: "NOT_RUN" };

const inFlight = (count) => until(async () => (await session()).inFlight === count);
const allEnded = () => until(async () => (await session()).sequences === 0);
const many = (make) => Array.from({ length: TOO_MANY_CALLS }, make);

/** What each step gave: its sum, or the reason for its failure. */
async function fates(steps) {
  return (await Promise.allSettled(steps)).map(({ value, reason }) =>
    value ? ints(value)[0] : reason.reason,
  );
}

test("a refused step fails those that were called for after it", async () => {
  const model = await open("running_sums");
  const faults = [
    [{ INPUT0: Float32Array.of(1) }, {}, "TENSOR_MISMATCH"],
    [ONE, { priority: -1 }, "INVALID_REQUEST"],
    [ONE, { timeout: 0 }, "TIMEOUT"],
  ];
  for (const [inputs, options, reason] of faults) {
    for (const before of [[], [1]]) {
      const sequence = model.sequence();
      const steps = before.map(() => sequence.infer(ONE));
      steps.push(sequence.infer(inputs, options), sequence.infer(ONE));
      assert.deepEqual(await fates(steps), [...before, reason, MISSED.reason]);
      await assert.rejects(sequence.infer(ONE), MISSED);
      await sequence.close();
    }
  }
  await allEnded();
});

test("a step that times out in the queue fails only those after it", async () => {
  const sequence = (await open("running_sums")).sequence();
  const earlier = [sequence.infer(ONE, { parameters: gate.parameters }), sequence.infer(ONE)];
  await assert.rejects(sequence.infer(ONE, { timeout: 50 }), { reason: "TIMEOUT" });
  gate.open();
  assert.deepEqual(await fates([...earlier, sequence.infer(ONE)]), [1, 2, MISSED.reason]);
});

test("steps fail after an abandoned one that did not run", async () => {
  const sequence = (await open("running_sums")).sequence();
  const step = (options) => sequence.infer(ONE, options);
  await abandon(step);
  await abandon(step, () => inFlight(2));
  await inFlight(1);
  gate.open();
  await assert.rejects(sequence.infer(ONE), MISSED);
});

test("a stream stops when its reader leaves, even while it waits for an answer", async () => {
  const model = await open("repeat");
  const returned = model.stream(ENDLESS, { parameters: gate.parameters });
  const waiting = returned.next();
  const piped = Readable.from(model.stream(ENDLESS, { parameters: gate.parameters })).resume();
  await inFlight(2);
  await returned.return();
  assert.equal((await waiting).done, true);
  await new Promise((closed) => piped.destroy().on("close", closed));
  gate.open();
  await inFlight(0);
});

test("a stream stops when it is aborted, though no one reads it", async () => {
  const controller = new AbortController();
  const parts = (await open("repeat")).stream(ENDLESS, { signal: controller.signal });
  await parts.next();
  controller.abort("enough");
  await inFlight(0);
  await assert.rejects(parts.next(), { reason: "CANCELLED", cause: "enough" });
});

test("a stream that is dropped without a word stops in the end", async () => {
  setFlagsFromString("--expose-gc");
  const collect = runInNewContext("gc");
  const readOne = (model) => model.stream(ENDLESS).next();
  await readOne(await open("repeat"));
  await until(async () => {
    collect();
    return (await session()).inFlight === 0;
  });
});

test("every wait ends while the daemon is frozen", async () => {
  const client = await connect();
  const model = await client.model("slow");
  const { pid } = await status();
  const timeout = 50;
  const calls = [
    () => connect({ timeout }),
    () => client.ready({ timeout }),
    () => client.model("echo", { timeout, wait: true }),
    () => model.describe({ timeout }),
    () => model.lease({ timeout }),
    () => model.pool(2, { timeout }),
  ];
  process.kill(pid, "SIGSTOP");
  try {
    await Promise.all(calls.map((call) => assert.rejects(call, { reason: "TIMEOUT" })));
  } finally {
    process.kill(pid, "SIGCONT");
  }
});

test("starts beyond the limit do not starve the holder of their slot", async () => {
  const client = await connect();
  const oneSlot = await client.model("running_sum");
  const holder = oneSlot.sequence();
  await holder.infer(ONE);
  const controller = new AbortController();
  const late = many(() => oneSlot.sequence());
  const starts = fates(late.map((each) => each.infer(ONE, { signal: controller.signal })));
  await until(async () => (await session()).inFlight > 300);
  assert.deepEqual(ints(await holder.infer(ONE)), [2]);

  controller.abort();
  assert.deepEqual(new Set(await starts), new Set(["CANCELLED"]));
  await Promise.all(late.map((each) => each.close()));
  const lease = await (await client.model("slow")).lease();
  await abandon((options) => lease.infer(options));
  gate.open();
  await lease.settle();
  await holder.close();
  await allEnded();
});
