// What the tests that need a daemon share.

import { rmSync, statSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { credentials } from "@grpc/grpc-js";
import { connect } from "tensorlease";
import * as v1 from "tensorlease/v1";

const target = `unix://${process.env.TENSORLEASE_SOCKET}`;
export const stub = new v1.TensorLeaseServiceClient(target, credentials.createInsecure());
export const status = () => promisify(stub.getStatus.bind(stub))({ brief: false });
export const session = async () => (await status()).sessions[0];

const parameters = JSON.parse(process.env.CLOSED_GATE);

/** Holds the requests that carry its parameters inside their model. */
export const gate = {
  parameters,
  arrival: () => until(() => statSync(`${parameters.gate}/arrivals`).size > 0),
  open: () => rmSync(`${parameters.gate}/closed`),
};

export async function open(name, options) {
  return (await connect(options)).model(name);
}

export async function until(condition) {
  while (!(await condition())) {
    await sleep(10);
  }
}

/** Starts a call, and aborts it once `isUnderWay` has resolved. */
export async function abandon(call, isUnderWay = gate.arrival) {
  const controller = new AbortController();
  const running = call({ parameters, signal: controller.signal });
  await isUnderWay();
  controller.abort();
  await running.catch(() => {});
}

export const ints = (result, name = "OUTPUT0") => [...result.output(name, "INT32")];
