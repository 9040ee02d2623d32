import { invalid, TensorLeaseError } from "./errors.js";

/** Options that limit a call. By default there is no limit. */
export interface CallOptions {
  /** Rejects with the reason `"CANCELLED"`, or `"TIMEOUT"` for an `AbortSignal.timeout`. */
  signal?: AbortSignal;
  /** In milliseconds. Rejects with `"TIMEOUT"`; 50 ms late if the daemon is frozen. */
  timeout?: number;
}

export const LONGEST_TIMER = 2 ** 31 - 1;

/** Wakes those that wait for something to change. */
export class Notifier {
  readonly #listeners = new Set<() => void>();

  /** Returns the function that stops listening. */
  listen(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  notify(): void {
    for (const listener of [...this.#listeners]) {
      listener();
    }
  }
}

// Node warns of a leak if many calls each listen to one signal.
const notifiers = new WeakMap<AbortSignal, Notifier>();

function notifierOf(signal: AbortSignal): Notifier {
  const known = notifiers.get(signal);
  if (known) {
    return known;
  }
  const notifier = new Notifier();
  signal.addEventListener("abort", () => notifier.notify(), { once: true });
  notifiers.set(signal, notifier);
  return notifier;
}

/** Aborts `controller` when `signal` is aborted. Returns the function that stops that. */
export function follow(signal: AbortSignal, controller: AbortController): () => void {
  const abort = () => controller.abort(signal.reason);
  if (signal.aborted) {
    abort();
  }
  return notifierOf(signal).listen(abort);
}

/** A call's timeout and signal. A wait on it keeps Node alive, which the connection does not. */
export class Deadline {
  /** For work that no caller waits for. It never ends, and lets Node exit. */
  static readonly background: Deadline = new Deadline();

  /** As `Date.now()`, or `Infinity`. */
  readonly at: number;
  readonly signal: AbortSignal | undefined;
  /** As the caller gave it, for errors to quote. */
  #timeout: number;
  #expired = false;

  constructor({ signal, timeout = Infinity }: CallOptions = {}) {
    if (typeof timeout !== "number" || Number.isNaN(timeout)) {
      throw invalid(`timeout must be a number of milliseconds, not ${String(timeout)}`);
    }
    this.at = timeout > LONGEST_TIMER ? Infinity : Date.now() + Math.ceil(timeout);
    this.signal = signal;
    this.#timeout = timeout;
  }

  /** The same, but that many milliseconds later. */
  extended(grace: number): Deadline {
    const later = new Deadline({ signal: this.signal, timeout: this.at - Date.now() + grace });
    later.#timeout = this.#timeout;
    return later;
  }

  /** Leaves half of the time for something else, if the first half is not too short. */
  halfway(least: number): Deadline {
    const left = this.at - Date.now();
    return left === Infinity || left <= least
      ? this
      : this.extended(Math.max(left / 2, least) - left);
  }

  timedOut(cause?: unknown): TensorLeaseError {
    return new TensorLeaseError("TIMEOUT", `the ${this.#describe()} passed`, { cause });
  }

  /** Rewrites the daemon's TIMEOUT to quote the caller's timeout, not what was left of it. */
  quoteIn(error: TensorLeaseError): TensorLeaseError {
    if (error.reason === "TIMEOUT" && this.at !== Infinity) {
      error.message = error.message.replace(/timeout of \d\S*/, this.#describe());
    }
    return error;
  }

  #describe(): string {
    const timeout = this.#timeout;
    return `timeout of ${timeout % 1000 === 0 ? `${timeout / 1000}s` : `${timeout}ms`}`;
  }

  /** Why the call must end now, if it must. */
  error(): TensorLeaseError | undefined {
    const cause = this.signal?.reason;
    if (this.#expired || Date.now() >= this.at) {
      return this.timedOut(cause);
    }
    if (cause?.name === "TimeoutError") {
      return new TensorLeaseError("TIMEOUT", "the timeout of the call's signal passed", { cause });
    }
    if (this.signal?.aborted) {
      return new TensorLeaseError("CANCELLED", "the call was aborted", { cause });
    }
    return undefined;
  }

  check(): void {
    const error = this.error();
    if (error) {
      throw error;
    }
  }

  /** Calls `ended` if the call must end. Returns the function that stops watching. */
  watch(ended: () => void): () => void {
    if (this === Deadline.background) {
      return () => {};
    }
    const expire = () => {
      this.#expired = true;
      ended();
    };
    const timer =
      this.at === Infinity
        ? setInterval(() => {}, LONGEST_TIMER)
        : setTimeout(expire, Math.max(this.at - Date.now(), 0));
    const stopListening = this.signal && notifierOf(this.signal).listen(ended);
    return () => {
      clearTimeout(timer);
      stopListening?.();
    };
  }

  /** Waits until it is notified, the call must end, or at most that many milliseconds. */
  async sleep(sources: Notifier[], most = LONGEST_TIMER): Promise<void> {
    this.check();
    const stops: (() => void)[] = [];
    await new Promise<void>((wake) => {
      const timer = setTimeout(wake, most).unref();
      stops.push(() => clearTimeout(timer), this.watch(wake));
      stops.push(...sources.map((notifier) => notifier.listen(wake)));
    });
    for (const stop of stops) {
      stop();
    }
  }

  /** Waits for work that must not be cut short. A value that comes too late goes to `unclaimed`. */
  race<T>(work: Promise<T>, unclaimed: (value: T) => void = () => {}): Promise<T> {
    return new Promise((resolve, reject) => {
      let claim: (value: T) => void = resolve;
      const stop = this.watch(() => {
        stop();
        claim = unclaimed;
        reject(this.error());
      });
      work.then((value) => claim(value), reject).finally(stop);
    });
  }
}
