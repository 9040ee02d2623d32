import { CallLimit } from "./call-limit.js";
import { Connection, RETRY_PAUSE_MILLISECONDS } from "./connection.js";
import { type Deadline, Notifier } from "./deadline.js";
import { after, TensorLeaseError } from "./errors.js";
import type { Method } from "./wire.js";

/** A session, as far as its calls need to know it. */
interface Owner {
  readonly end: TensorLeaseError | undefined;
}

/** Whether an error means that the session's stream is about to end. */
export function isForNextDaemon(error: unknown): error is TensorLeaseError {
  const reasons = ["DAEMON_UNAVAILABLE", "SHUTTING_DOWN", "SESSION_UNKNOWN"];
  return error instanceof TensorLeaseError && reasons.includes(error.reason);
}

/** Sends calls while there is a session, and queues them while there is none. */
export class Dispatcher {
  readonly connection: Connection;
  readonly callLimit = new CallLimit();
  /** Notifies when a daemon comes or goes, and at the end. */
  readonly changed = new Notifier();
  /** Why no call will be made any more, once that is so. */
  end: TensorLeaseError | undefined;
  readonly #reconnectWait: number;
  #lastNumber = 0n;
  #isUp = false;
  /** Why the latest attempt at a session failed or ended. */
  #obstacle: TensorLeaseError | undefined;

  constructor(socket: string, reconnectWait: number) {
    this.connection = new Connection(socket);
    this.#reconnectWait = reconnectWait;
  }

  nextNumber(): bigint {
    return ++this.#lastNumber;
  }

  noteUp(): void {
    this.#isUp = true;
    this.changed.notify();
  }

  noteDown(why: TensorLeaseError): void {
    this.#isUp = false;
    this.#obstacle = why;
    this.changed.notify();
  }

  /** Waits for the first session; with `wait`, even though there is no daemon yet. */
  async opened(deadline: Deadline, wait: boolean): Promise<void> {
    while (!this.#isUp) {
      const obstacle = this.#obstacle;
      const isOver = deadline.error()?.reason === "TIMEOUT";
      if (obstacle && (isOver || !wait || !obstacle.retryable)) {
        throw obstacle;
      }
      await deadline.sleep([this.changed]);
    }
  }

  /** Waits until a daemon has the session, for as long as a call would. */
  untilUp(deadline: Deadline): Promise<void> {
    return this.call(deadline, async () => {});
  }

  /**
   * Retries `attempt` until a daemon answers it, or `owner` has ended. If a daemon may have acted
   * on it, it is retried only if it is `repeatable`.
   */
  async call<T>(
    deadline: Deadline,
    attempt: () => Promise<T>,
    { owner, repeatable = false }: { owner?: Owner; repeatable?: boolean } = {},
  ): Promise<T> {
    let giveUpAt: number | undefined;
    for (;;) {
      const end = this.end ?? owner?.end;
      if (end) {
        throw after("NOT_RUN", end);
      }
      deadline.check();
      let obstacle = this.#obstacle;
      if (this.#isUp) {
        try {
          return await attempt();
        } catch (error) {
          if (!isForNextDaemon(error) || (error.outcome !== "NOT_RUN" && !repeatable)) {
            throw error;
          }
          obstacle = error;
        }
      }
      giveUpAt ??= Date.now() + this.#reconnectWait;
      if (obstacle && Date.now() >= giveUpAt) {
        throw after("NOT_RUN", obstacle);
      }
      await deadline.sleep([this.changed], RETRY_PAUSE_MILLISECONDS);
    }
  }

  /** Makes an idempotent unary call. `sendBy` limits how long it waits to be sent. */
  async ask<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
    deadline: Deadline,
    owner?: Owner,
    sendBy = deadline,
  ): Promise<Response> {
    const share = this.callLimit.of(method, request);
    const attempt = () => this.connection.unary(method, request, deadline);
    await share.enter(sendBy);
    try {
      return await this.call(sendBy, attempt, { owner, repeatable: true });
    } catch (error) {
      throw error instanceof TensorLeaseError ? after("NOT_RUN", sendBy.quoteIn(error)) : error;
    } finally {
      share.leave();
    }
  }
}
