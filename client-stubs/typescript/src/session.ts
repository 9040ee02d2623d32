import { RETRY_MILLISECONDS } from "./channel.js";
import { Deadline } from "./deadline.js";
import { isRefusal, TensorLeaseError } from "./errors.js";
import { isForNextDaemon, type Link } from "./link.js";
import { MOST_SETTLES } from "./open-calls.js";
import { Stock } from "./stock.js";
import { type Method, methods } from "./wire.js";

/** How long a Settle keeps its place among the open calls, if those are running short. */
const CROWDED_SETTLE_MICROSECONDS = 500_000n;

/**
 * The token, leases and requests that go together. It may be resumed many times. Whatever names a
 * lease refers to its session, so its ids never meet those of the next.
 */
export class Session {
  readonly link: Link;
  readonly token: string;
  readonly stock: Stock = new Stock(this);
  /** Why its leases can be used no more, once that is so. */
  end: TensorLeaseError | undefined;
  #lastNumber = 0n;
  #unsettled = 0;

  constructor(link: Link, token: string) {
    this.link = link;
    this.token = token;
  }

  nextNumber(): bigint {
    return ++this.#lastNumber;
  }

  finish(why: TensorLeaseError): void {
    this.end = why;
    this.stock.closeFiles();
  }

  /** Makes a unary call with this session's token. */
  ask<Request extends { session: string }, Response>(
    method: Method<Request, Response>,
    request: Omit<Request, "session">,
    deadline: Deadline,
    patience?: Deadline,
  ): Promise<Response> {
    const whole = { ...request, session: this.token } as Request;
    return this.link.ask(method, whole, deadline, this, patience);
  }

  /** Makes a call that must reach a daemon, however long there is none, while the session lasts. */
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
      await Deadline.background.sleep([], RETRY_MILLISECONDS);
    }
    return undefined;
  }

  /** Gives a lease back in the background. That fails only if it has gone already. */
  release(leaseId: bigint): void {
    this.tell(methods.release, { leaseId }).catch(() => {});
  }

  /** Resolves once a request that ended with this error can touch no memory any more. */
  async settle(number: bigint, error: unknown): Promise<void> {
    if (error instanceof TensorLeaseError && error.settled) {
      return;
    }
    this.#unsettled++;
    // Only the daemon's word or the session's end makes the memory safe, so no error ends this.
    while (!this.end) {
      // Requests to a hung model must not take every place from those that will settle.
      const timeoutUs = this.#unsettled > MOST_SETTLES / 2 ? CROWDED_SETTLE_MICROSECONDS : 0n;
      const response = await this.tell(methods.settle, { number, timeoutUs }).catch(() => {});
      if (response) {
        for (const leaseId of response.leaseIds) {
          this.release(leaseId);
        }
        break;
      }
      await Deadline.background.sleep([], RETRY_MILLISECONDS);
    }
    this.#unsettled--;
  }
}
