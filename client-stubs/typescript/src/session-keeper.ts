import { RETRY_PAUSE_MILLISECONDS } from "./connection.js";
import { Deadline } from "./deadline.js";
import { Dispatcher } from "./dispatcher.js";
import { after, errorFromWire, TensorLeaseError } from "./errors.js";
import { type CacheLimits, LeaseCache } from "./lease-cache.js";
import { Session } from "./session.js";
import { methods, type pb } from "./wire.js";

/** `ConnectOptions`, with every default filled in. */
export interface Settings extends CacheLimits {
  socket: string;
  name: string;
  reconnectWait: number;
}

/**
 * Keeps a session open across restarts of the daemon. It asks each new daemon to resume the
 * session, and opens a new one if the daemon does not know it.
 */
export class SessionKeeper {
  readonly dispatcher: Dispatcher;
  /** The sequences that the next daemon must not end. */
  readonly sequences = new Set<pb.Holdings_OpenSequence>();
  readonly #settings: Settings;
  #cache: LeaseCache | undefined;
  #closing: Promise<void> | undefined;

  constructor(settings: Settings) {
    this.#settings = settings;
    this.dispatcher = new Dispatcher(settings.socket, settings.reconnectWait);
    void this.#keep();
  }

  /** The session that a daemon has, or that the next will be asked to resume. */
  get session(): Session | undefined {
    return this.#cache?.session;
  }

  /** The leases of the current session, once a daemon has that. */
  cache(deadline: Deadline): Promise<LeaseCache> {
    return this.dispatcher.call(deadline, async () => this.#cache as LeaseCache);
  }

  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  async #close(): Promise<void> {
    const why = new TensorLeaseError("SESSION_UNKNOWN", "this client is closed");
    this.#finish(why);
    await this.#cache?.releaseAtClose();
    this.dispatcher.connection.close(why);
  }

  #finish(why: TensorLeaseError): void {
    this.dispatcher.end = why;
    this.#cache?.endSession(why);
    this.dispatcher.noteDown(why);
  }

  /** Holds a session's stream open until the client is closed or revoked. */
  async #keep(): Promise<void> {
    while (!this.dispatcher.end) {
      const why = await this.#attend();
      if (this.dispatcher.end) {
        return;
      }
      this.dispatcher.noteDown(why);
      if (why.reason === "REVOKED") {
        this.#finish(why);
      } else if (why.reason === "SESSION_UNKNOWN" && this.#cache) {
        const message =
          "the daemon was stopped and started, and leases from before are lost. " +
          "The client has a new session: lease anew";
        this.#cache.endSession(new TensorLeaseError("LEASE_LOST", message));
        this.#cache = undefined;
      } else {
        await Deadline.background.sleep([], RETRY_PAUSE_MILLISECONDS);
      }
    }
  }

  /** Opens or resumes the session, acts on its events, and returns why its stream ended. */
  async #attend(): Promise<TensorLeaseError> {
    const request = {
      name: this.#settings.name,
      resume: this.session?.token ?? "",
      keep: this.#cache && {
        leaseIds: this.#cache.listForResuming(),
        sequences: [...this.sequences],
      },
    };
    const { connection } = this.dispatcher;
    try {
      for await (const event of connection.stream(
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
    if (opened && !this.dispatcher.end) {
      this.#cache ??= new LeaseCache(new Session(this.dispatcher, opened.session), this.#settings);
      this.#cache.loseAllBut(opened.leaseIds);
      this.dispatcher.noteUp();
    } else if (trim) {
      this.#cache?.makeRoom();
    } else if (leasesLost) {
      this.#cache?.lose(leasesLost.leaseIds, errorFromWire(leasesLost.error));
    }
  }
}
