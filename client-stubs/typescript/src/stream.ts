/** The iterator that a caller reads a decoupled model's answers from. */

import type { Replies } from "./connection.js";
import { type CallOptions, Deadline, follow } from "./deadline.js";
import { after, type TensorLeaseError } from "./errors.js";
import { Result } from "./result.js";
import type { pb } from "./wire.js";

export type Results = AsyncGenerator<Result, void>;

/** The reason for an abort that is no error, since the reader asked for it. */
const LEFT = Symbol("the reader left");

const dropped = new FinalizationRegistry<AbortController>((controller) => controller.abort());

/**
 * Opens a stream when it is first read, and cancels it as soon as its reader leaves. A plain
 * generator would put off `return` and `throw` until the answer that it waits for had come.
 */
export function cancellable(
  options: CallOptions,
  open: (deadline: Deadline) => Promise<Results>,
): Results {
  const controller = new AbortController();
  const results = read(options, controller, open);
  const { return: leave, throw: fail } = results;
  results.return = (value) => {
    controller.abort(LEFT);
    return leave.call(results, value);
  };
  results.throw = (error) => {
    controller.abort(LEFT);
    return fail.call(results, error);
  };
  dropped.register(results, controller);
  return results;
}

async function* read(
  { signal, timeout }: CallOptions,
  controller: AbortController,
  open: (deadline: Deadline) => Promise<Results>,
): Results {
  const stopFollowing = signal && follow(signal, controller);
  try {
    yield* await open(new Deadline({ signal: controller.signal, timeout }));
  } catch (error) {
    if (controller.signal.reason !== LEFT) {
      throw error;
    }
  } finally {
    stopFollowing?.();
  }
}

export async function* resultsOf(
  first: IteratorResult<pb.InferStreamResponse>,
  replies: Replies<pb.InferStreamResponse>,
  deadline: Deadline,
): Results {
  try {
    for (let reply = first; !reply.done; reply = await replies.next()) {
      if (deadline.signal?.aborted) {
        throw after("UNKNOWN", deadline.error() as TensorLeaseError);
      }
      yield new Result(reply.value.response as pb.InferResponse);
    }
  } finally {
    replies.cancel();
  }
}
