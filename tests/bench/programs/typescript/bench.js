// The benchmark's TypeScript contender: a lease that is kept.

import { createInterface } from "node:readline";
import { connect } from "tensorlease";

const [contender, socket] = process.argv.slice(2);
if (contender !== "lease") {
  console.error("usage: typescript lease SOCKET TRITON_GRPC TRITON_HTTP");
  process.exit(2);
}

const client = await connect({ socket });
const model = await client.model("probe");
let lease;
let data;
let value = 0;

async function timeOneRequest() {
  value = (value % 255) + 1;
  const start = process.hrtime.bigint();
  await lease.write({ DATA: data.fill(value) });
  const [sum] = (await lease.infer()).output("SUM", "INT64");
  const nanoseconds = process.hrtime.bigint() - start;
  if (sum !== BigInt(data.length + 3 * value)) {
    throw new Error(`${data.length} bytes of ${value} gave ${sum}`);
  }
  return nanoseconds;
}

for await (const line of createInterface({ input: process.stdin })) {
  const [size, microseconds] = line.split(" ").map(Number);
  if (size !== data?.length) {
    lease?.close();
    lease = await model.lease({ shapes: { DATA: [size] } });
    data = new Uint8Array(size);
  }
  const end = performance.now() + microseconds / 1000;
  const times = [];
  do {
    times.push(await timeOneRequest());
  } while (performance.now() < end);
  console.log(times.join(" "));
}
await client.close();
