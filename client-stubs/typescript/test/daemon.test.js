// What is this client's own, and so beyond the conformance suite.
// tests/typescript_client runs each test against the real daemon and Triton.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readdirSync } from "node:fs";
import { test } from "node:test";
import { promisify } from "node:util";
import * as v1 from "tensorlease/v1";
import { open, status, stub, until } from "./support.js";

const shapes = { INPUT0: [4], OUTPUT0: [4] };

test("Node stays for a call, but not for an idle client or an abandoned request", async () => {
  const program = `
    import { connect } from "tensorlease";
    const model = await (await connect()).model("slow");
    const inputs = { INPUT0: new Int32Array(4) };
    await model.infer(inputs, { parameters: { delay_ms: 300 } });
    const lease = await model.lease();
    const parameters = JSON.parse(process.env.CLOSED_GATE);
    await lease.infer({ parameters, timeout: 300 }).catch((error) => console.log(error.reason));
  `;
  const { stdout } = await promisify(execFile)("node", ["--input-type=module", "-e", program]);
  assert.equal(stdout, "TIMEOUT\n");
});

test("one signal aborts many calls, with its reason as the cause and no warning", async () => {
  const warnings = [];
  process.on("warning", (warning) => warnings.push(warning));
  const model = await open("slow");
  const controller = new AbortController();
  const options = { signal: controller.signal, parameters: JSON.parse(process.env.CLOSED_GATE) };
  const inputs = { INPUT0: new Int32Array(4) };
  const calls = Array.from({ length: 20 }, () => model.infer(inputs, options));
  await until(async () => (await status()).sessions[0].inFlight === 20);
  controller.abort("enough");
  const expected = { reason: "CANCELLED", cause: "enough" };
  await Promise.all(calls.map((call) => assert.rejects(call, expected)));
  const timed = model.infer(inputs, { ...options, signal: AbortSignal.timeout(50) });
  await assert.rejects(timed, { reason: "TIMEOUT" });
  assert.deepEqual(warnings, []);
});

test("large tensors reuse their leases, whose files are closed when they expire", async () => {
  const model = await open("echo", { warmTime: 3000 });
  const before = (await status()).counters.registrations;
  const descriptors = readdirSync("/proc/self/fd").length;
  const kept = [];
  for (const index of [0, 1, 2, 3]) {
    const INPUT0 = new Int32Array(1_000_000 - index).fill(index);
    kept.push([INPUT0, await model.infer({ INPUT0 }, { shapes: { OUTPUT0: [1_000_000] } })]);
  }
  // The first has no room for outputs.
  assert.equal((await status()).counters.registrations - before, 2n);
  await until(async () => (await status()).leases.length === 0);
  await until(() => readdirSync("/proc/self/fd").length <= descriptors);
  for (const [input, result] of kept) {
    assert.deepEqual(result.output("OUTPUT0", "INT32"), input);
  }
});

test("64-bit integers keep every bit", async () => {
  const INPUT0 = BigUint64Array.of(2n ** 64n - 1n);
  const parameters = { big: 2n ** 63n - 1n };
  const result = await (await open("identity_uint64")).infer({ INPUT0 }, { parameters });
  assert.deepEqual(result.output("OUTPUT0", "UINT64"), INPUT0);
  assert.equal(result.parameters.big, parameters.big);
});

test("outputs can be read into an array, or left in the lease", async () => {
  const lease = await (await open("echo")).lease({ shapes });
  await lease.write({ INPUT0: Int32Array.of(1, 2) });
  const OUTPUT0 = new Int32Array(3);
  const result = await lease.infer({ into: { OUTPUT0 } });
  assert.deepEqual([...OUTPUT0], [1, 2, 0]);
  assert.equal(result.outputs.OUTPUT0.data.buffer, OUTPUT0.buffer);
  const tooSmall = lease.infer({ into: { OUTPUT0: new Int32Array(1) } });
  await assert.rejects(tooSmall, { reason: "TENSOR_MISMATCH", outcome: "RAN" });
  const { shape, data } = (await lease.infer({ leave: ["OUTPUT0"] })).outputs.OUTPUT0;
  assert.deepEqual([shape, data.length], [[2], 0]);
});

test("steps that are not awaited run in order", async () => {
  const model = await open("running_sums");
  const sequence = model.sequence();
  const lease = await model.lease();
  await lease.write({ INPUT0: Int32Array.of(100) });
  const steps = [{ INPUT0: Int32Array.of(1) }, lease, { INPUT0: Int32Array.of(10) }];
  const results = await Promise.all(steps.map((step) => sequence.infer(step)));
  const sums = results.map((result) => result.output("OUTPUT0", "INT32")[0]);
  assert.deepEqual(sums, [1, 101, 111]);
});

test("a step on a lease is not overtaken by the next write", async () => {
  const model = await open("running_sums");
  const sequence = model.sequence();
  const lease = await model.lease();
  await lease.write({ INPUT0: Int32Array.of(1) });
  const step = sequence.infer(lease);
  await lease.write({ INPUT0: Int32Array.of(20) });
  assert.equal((await step).output("OUTPUT0", "INT32")[0], 1);
  await sequence.close();
  await assert.rejects(sequence.infer(lease), { reason: "SEQUENCE_NOT_STARTED" });
  await lease.settle();
});

test("an array is left alone once reading into it from a GPU was aborted", async () => {
  const lease = await (await open("slow")).lease({ memory: "cuda" });
  await lease.write({ INPUT0: Int32Array.of(1, 2, 3, 4) });
  const controller = new AbortController();
  const array = new Int32Array(4);
  const into = {
    get OUTPUT0() {
      queueMicrotask(() => controller.abort());
      return array;
    },
  };
  const expected = { reason: "CANCELLED", outcome: "RAN" };
  await assert.rejects(lease.infer({ into, signal: controller.signal }), expected);
  await lease.settle();
  assert.deepEqual([...array], [0, 0, 0, 0]);
});

test("bare arrays follow a reloaded model", async () => {
  const model = await open("changing");
  const configJson = JSON.stringify((await model.describe()).config).replaceAll("INT32", "FP32");
  const request = v1.LoadModelRequest.create({ model: "changing", configJson });
  await promisify(stub.loadModel.bind(stub))(request);

  const result = await model.infer({ INPUT0: Float32Array.of(0.5) });
  assert.equal(result.output("OUTPUT0", "FP32")[0], 0.5);
});
