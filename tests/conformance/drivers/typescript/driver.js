// The TypeScript client's conformance driver. See tests/conformance/README.md.

import { randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { connect, TensorLeaseError } from "tensorlease";

const TYPED = {
  INT32: (values) => Int32Array.from(values),
  INT64: (values) => BigInt64Array.from(values, BigInt),
  FP32: (values) => Float32Array.from(values),
};

const objects = new Map();
const controllers = new Map();

function mapValues(record, change) {
  const entries = Object.entries(record ?? {});
  return Object.fromEntries(entries.map(([name, value]) => [name, change(value, name)]));
}

function inputsOf(command) {
  return mapValues(command.inputs, ({ datatype, shape, values, strings, file }) => {
    const data = TYPED[datatype]?.(values ?? []) ?? strings ?? readFileSync(file);
    return { datatype, shape, data };
  });
}

function layoutOf({ shapes, byte_sizes, memory, split, wait_ms }) {
  return { shapes, byteSizes: byte_sizes, memory, split, waitForRoom: wait_ms };
}

function optionsOf({ id, options = {} }) {
  const { timeout_ms, queue_timeout_ms, request_id, ...sameNames } = options;
  const renamed = { timeout: timeout_ms, queueTimeout: queue_timeout_ms, id: request_id };
  return { ...sameNames, ...renamed, signal: controllers.get(id).signal };
}

function replyOf(result) {
  const outputs = mapValues(result.outputs, ({ datatype, shape, data }, name) => {
    if (datatype in TYPED) {
      return { datatype, shape, values: Array.from(result.output(name, datatype)) };
    }
    if (datatype === "BYTES") {
      return { datatype, shape, strings: result.strings(name) };
    }
    const file = randomUUID();
    writeFileSync(file, data);
    return { datatype, shape, file };
  });
  return { outputs, request_id: result.id, version: result.version, parameters: result.parameters };
}

/** A loop over a stream. It begins at once, where a generator waits to be asked. */
class Loop {
  constructor(model, command) {
    this.parts = model.stream(inputsOf(command), optionsOf(command));
    this.first = this.parts.next();
    this.first.catch(() => {});
  }

  async next() {
    const next = this.first ?? this.parts.next();
    this.first = undefined;
    const { done, value } = await next;
    return done ? { done } : replyOf(value);
  }

  async close() {
    await this.parts.return();
  }
}

// These give the object to keep.
const makers = {
  connect: (_, { socket, name, wait_ms }) =>
    connect({ socket, name, wait: !!wait_ms, timeout: wait_ms }),
  model: (client, { name, version }) => client.model(name, { version }),
  lease: (model, command) => model.lease(layoutOf(command)),
  pool: (model, command) => model.pool(command.size, layoutOf(command)),
  acquire: (pool, command) => pool.acquire({ timeout: command.timeout_ms }),
  sequence: (model, { sequence_id, shared, start }) =>
    model.sequence({ id: sequence_id, shared, start }),
  stream: (model, command) => new Loop(model, command),
  // The library gives no view of a lease, only where it lies.
  view: (lease, { name }) => lease.layout.inputs[name],
};

// These give the reply.
const actions = {
  async describe(model) {
    const { inputs, outputs, maxBatchSize, decoupled, stateful } = await model.describe();
    const brief = ({ name, datatype, shape }) => ({ name, datatype, shape });
    const tensors = { inputs: inputs.map(brief), outputs: outputs.map(brief) };
    return { ...tensors, max_batch_size: maxBatchSize, decoupled, stateful };
  },
  infer: (model, command) => model.infer(inputsOf(command), optionsOf(command)).then(replyOf),
  write: (lease, command) => lease.write(inputsOf(command)),
  run: (lease, command) => lease.infer(optionsOf(command)).then(replyOf),
  gpu_handle(lease) {
    const [{ cudaHandle, device }] = Object.values(lease.layout.inputs);
    return { handle: Buffer.from(cudaHandle).toString("hex"), device };
  },
  peek({ path, offset, byteSize }) {
    const bytes = new Uint8Array(readFileSync(path).subarray(offset, offset + byteSize));
    return { values: Array.from(new Int32Array(bytes.buffer)) };
  },
  step(sequence, command) {
    const source = objects.get(command.lease) ?? inputsOf(command);
    return sequence.infer(source, { ...optionsOf(command), end: command.end }).then(replyOf);
  },
  next: (loop) => loop.next(),
  close: (object) => object.close(),
  cancel: (_, { target }) => controllers.get(target)?.abort(),
};

async function run(command) {
  const target = objects.get(command.on);
  if (command.op in makers) {
    objects.set(command.as, await makers[command.op](target, command));
    return {};
  }
  const act = () => actions[command.op](target, command);
  if (command.times === undefined) {
    return act();
  }
  const calls = Array.from({ length: command.times }, () => act().catch(describeError));
  return { results: await Promise.all(calls) };
}

function describeError(error) {
  if (!(error instanceof TensorLeaseError)) {
    return { error: { reason: "OTHER", message: error.stack } };
  }
  const { reason, outcome, retryable, message } = error;
  return { error: { reason, outcome, retryable, message } };
}

async function answer(command) {
  controllers.set(command.id, new AbortController());
  const reply = await run(command).catch(describeError);
  controllers.delete(command.id);
  const withoutBigInts = (_, value) => (typeof value === "bigint" ? Number(value) : value);
  console.log(JSON.stringify({ ...reply, id: command.id }, withoutBigInts));
}

createInterface({ input: process.stdin })
  .on("line", (line) => answer(JSON.parse(line)))
  .on("close", () => process.exit());
