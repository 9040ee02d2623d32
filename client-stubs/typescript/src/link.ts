import { Channel, RETRY_MILLISECONDS } from "./channel.js";
import { Bell, Deadline } from "./deadline.js";
import { after, errorFromWire, TensorLeaseError } from "./errors.js";
import { OpenCalls } from "./open-calls.js";
import { Session } from "./session.js";
import { type Method, methods, type pb } from "./wire.js";

/** `ConnectOptions`, with every default filled in. */
export interface Settings {
  socket: string;
  name: string;
  reconnectWait: number;
  warmBytes: number;
  warmTime: number;
}

/** Whether the session's stream is about to end, and to tell us more. */
export function isForNextDaemon(error: unknown): error is TensorLeaseError {
  const reasons = ["DAEMON_UNAVAILABLE", "SHUTTING_DOWN", "SESSION_UNKNOWN"];
  return error instanceof TensorLeaseError && reasons.includes(error.reason);
}

/**
 * Keeps the process in session, through one daemon after another. Each new daemon is asked to
 * resume the session. If it does not know it, another is opened.
 */
export class Link {
  readonly settings: Settings;
  readonly channel: Channel;
  readonly openCalls = new OpenCalls();
  /** Rings when a daemon comes or goes, and at the end. */
  readonly changed = new Bell();
  #session: Session | undefined;
  #isUp = false;
  /** Why the latest attempt at a session failed or ended. */
  #obstacle: TensorLeaseError | undefined;
  #end: TensorLeaseError | undefined;
  #closing: Promise<void> | undefined;

  constructor(settings: Settings) {
    this.settings = settings;
    this.channel = new Channel(settings.socket);
    void this.#keep();
  }

  /** The session that a daemon has, or that the next will be asked to resume. */
  get latestSession(): Session | undefined {
    return this.#session;
  }

  /** Waits for the first session; if `patient`, even though there is no daemon yet. */
  async opened(deadline: Deadline, patient: boolean): Promise<void> {
    while (!this.#isUp) {
      const obstacle = this.#obstacle;
      const isOver = deadline.error()?.reason === "TIMEOUT";
      if (obstacle && (isOver || !patient || !obstacle.retryable)) {
        throw obstacle;
      }
      await deadline.sleep([this.changed]);
    }
  }

  /** The current session, once a daemon has it. */
  session(deadline: Deadline): Promise<Session> {
    return this.call(deadline, async (session) => session);
  }

  /**
   * Tries `attempt` until a daemon has answered it, or `owner` has ended. One that a daemon may
   * have acted on is tried again only if it is `repeatable`.
   */
  async call<T>(
    deadline: Deadline,
    attempt: (session: Session) => Promise<T>,
    { owner, repeatable = false }: { owner?: Session; repeatable?: boolean } = {},
  ): Promise<T> {
    let giveUpAt: number | undefined;
    for (;;) {
      const end = this.#end ?? owner?.end;
      if (end) {
        throw after("NOT_RUN", end);
      }
      deadline.check();
      let obstacle = this.#obstacle;
      if (this.#isUp && this.#session) {
        try {
          return await attempt(this.#session);
        } catch (error) {
          if (!isForNextDaemon(error) || (error.outcome !== "NOT_RUN" && !repeatable)) {
            throw error;
          }
          obstacle = error;
        }
      }
      giveUpAt ??= Date.now() + this.settings.reconnectWait;
      if (obstacle && Date.now() >= giveUpAt) {
        throw after("NOT_RUN", obstacle);
      }
      await deadline.sleep([this.changed], RETRY_MILLISECONDS);
    }
  }

  /** Makes a unary call that does no harm if it is made twice. `patience` bounds its wait to go. */
  async ask<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
    deadline: Deadline,
    owner?: Session,
    patience = deadline,
  ): Promise<Response> {
    const share = this.openCalls.of(method, request);
    const attempt = () => this.channel.unary(method, request, deadline);
    await share.enter(patience);
    try {
      return await this.call(patience, attempt, { owner, repeatable: true });
    } catch (error) {
      throw error instanceof TensorLeaseError ? after("NOT_RUN", error) : error;
    } finally {
      share.leave();
    }
  }

  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  async #close(): Promise<void> {
    const why = new TensorLeaseError("SESSION_UNKNOWN", "this client is closed");
    this.#finish(why);
    await this.#session?.stock.releaseAtClose();
    this.channel.close(why);
  }

  #finish(why: TensorLeaseError): void {
    this.#end = why;
    this.#session?.finish(why);
    this.#goDown(why);
  }

  #goDown(why: TensorLeaseError): void {
    this.#isUp = false;
    this.#obstacle = why;
    this.changed.ring();
  }

  /** Holds a session's stream open until the client is closed or revoked. */
  async #keep(): Promise<void> {
    while (!this.#end) {
      const why = await this.#attend();
      if (this.#end) {
        return;
      }
      if (why.reason === "REVOKED") {
        this.#finish(why);
      } else if (why.reason === "SESSION_UNKNOWN" && this.#session) {
        const message =
          "the daemon was stopped and started, and leases from before are lost. " +
          "The client has a new session: lease anew";
        this.#session.finish(new TensorLeaseError("LEASE_LOST", message));
        this.#session = undefined;
      } else {
        this.#goDown(why);
        await Deadline.background.sleep([], RETRY_MILLISECONDS);
      }
    }
  }

  /** Opens or resumes the session, acts on its events, and returns why its stream ended. */
  async #attend(): Promise<TensorLeaseError> {
    const request = {
      name: this.settings.name,
      resume: this.#session?.token ?? "",
      keep: undefined,
    };
    try {
      for await (const event of this.channel.stream(
        methods.openSession,
        request,
        Deadline.background,
      )) {
        this.#onEvent(event);
      }
    } catch (error) {
      if (!(error instanceof TensorLeaseError)) {
        throw error;
      }
      return after("NOT_RUN", error);
    }
    return new TensorLeaseError("DAEMON_UNAVAILABLE", "the daemon ended the session's stream");
  }

  #onEvent({ opened, trim, leasesLost }: pb.OpenSessionResponse): void {
    if (opened && !this.#end) {
      this.#session ??= new Session(this, opened.session);
      this.#session.stock.reconcile(opened.leaseIds);
      this.#isUp = true;
      this.changed.ring();
    } else if (trim) {
      this.#session?.stock.makeRoom();
    } else if (leasesLost) {
      this.#session?.stock.lose(leasesLost.leaseIds, errorFromWire(leasesLost.error));
    }
  }
}
