import { MOST_OPEN_SETTLES } from "./call-limit.js";
import { RETRY_PAUSE_MILLISECONDS } from "./connection.js";
import { Deadline } from "./deadline.js";
import { type Dispatcher, isForNextDaemon } from "./dispatcher.js";
import { isRefusal, TensorLeaseError } from "./errors.js";
import { type Method, methods } from "./wire.js";

/** How long a Settle stays open before it makes way for others that are queued. */
const CROWDED_SETTLE_MICROS = 100_000n;

/**
 * A session's token, leases and requests. It may be resumed many times. Everything that uses a
 * lease refers to its session, so lease ids of different sessions are never confused.
 */
export class Session {
  readonly dispatcher: Dispatcher;
  readonly token: string;
  /** Why its leases can be used no more, once that is so. */
  end: TensorLeaseError | undefined;
  #unsettled = 0;

  constructor(dispatcher: Dispatcher, token: string) {
    this.dispatcher = dispatcher;
    this.token = token;
  }

  /** Makes a unary call with this session's token. */
  ask<Request extends { session: string }, Response>(
    method: Method<Request, Response>,
    request: Omit<Request, "session">,
    deadline: Deadline,
    sendBy?: Deadline,
  ): Promise<Response> {
    const whole = { ...request, session: this.token } as Request;
    return this.dispatcher.ask(method, whole, deadline, this, sendBy);
  }

  /** Makes a call that must reach a daemon. It retries for as long as the session lasts. */
  async tell<Request extends { session: string }, Response>(
    method: Method<Request, Response>,
    request: Omit<Request, "session">,
  ): Promise<Response | undefined> {
    while (!this.end) {
      try {
        return await this.ask(method, request, Deadline.background);
      } catch (error) {
        if (!this.end && !isForNextDaemon(error) && !isRefusal(error, "LIMIT_EXCEEDED")) {
          throw error;
        }
      }
      await Deadline.background.sleep([], RETRY_PAUSE_MILLISECONDS);
    }
    return undefined;
  }

  /** Resolves once a request that ended with this error can touch no memory any more. */
  async settle(number: bigint, error: unknown): Promise<void> {
    if (error instanceof TensorLeaseError && error.settled) {
      return;
    }
    this.#unsettled++;
    // The memory is safe only once the daemon answers or the session ends, so retry on any error.
    while (!this.end) {
      // Settles for a hung model must not block those that can finish.
      const timeoutUs = this.#unsettled > MOST_OPEN_SETTLES / 2 ? CROWDED_SETTLE_MICROS : 0n;
      if (await this.tell(methods.settle, { number, timeoutUs }).catch(() => {})) {
        break;
      }
      await Deadline.background.sleep([], RETRY_PAUSE_MILLISECONDS);
    }
    this.#unsettled--;
  }
}
