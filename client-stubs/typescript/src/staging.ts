/** Requests that copy their inputs into a workspace of their own. */

import type { Deadline } from "./deadline.js";
import type { LayoutOptions } from "./options.js";
import { encodeInputs, type Planner } from "./planner.js";
import type { Result } from "./result.js";
import type { Results } from "./stream.js";
import type { Inputs } from "./tensor.js";
import type { pb } from "./wire.js";
import { Workspace } from "./workspace.js";

export function inferOnce(
  planner: Planner,
  inputs: Inputs,
  request: pb.InferRequest,
  options: LayoutOptions,
  deadline: Deadline,
): Promise<Result> {
  const send = (workspace: Workspace) => workspace.infer(request, deadline);
  return stage(planner, inputs, { ...options, streamed: false }, deadline, send);
}

export function streamOnce(
  planner: Planner,
  inputs: Inputs,
  request: pb.InferRequest,
  options: LayoutOptions,
  deadline: Deadline,
): Promise<Results> {
  const send = (workspace: Workspace) => workspace.stream(request, deadline);
  return stage(planner, inputs, { ...options, streamed: true }, deadline, send);
}

function stage<T>(
  planner: Planner,
  inputs: Inputs,
  options: LayoutOptions & { streamed: boolean },
  deadline: Deadline,
  send: (workspace: Workspace) => Promise<T>,
): Promise<T> {
  return planner.withInfo(deadline, async (info) => {
    const encoded = encodeInputs(info, inputs);
    const plan = await planner.planFor(info, encoded, options, deadline);
    const workspace = await Workspace.take(planner, plan, options, deadline);
    try {
      await workspace.write(encoded, deadline);
      return await send(workspace);
    } finally {
      workspace.close();
    }
  });
}
