import { type Deadline, Notifier } from "./deadline.js";
import type { Dispatcher } from "./dispatcher.js";
import type { TensorLeaseError } from "./errors.js";

interface Waiter<T> {
  notifier: Notifier;
  /** What it was handed: nothing yet, or one item. */
  served: T[];
}

/** Items that callers take turns with, first come, first served. */
export class Queue<T> {
  readonly #dispatcher: Dispatcher;
  readonly #items: T[];
  readonly #waiters = new Set<Waiter<T>>();
  #closed: TensorLeaseError | undefined;
  #dispose: (item: T) => void = () => {};

  constructor(dispatcher: Dispatcher, items: T[]) {
    this.#dispatcher = dispatcher;
    this.#items = items;
  }

  /** Whether `take` would not wait. */
  get hasItem(): boolean {
    return this.#items.length > 0;
  }

  /** Waits for an item. That may depend on the daemon, so this gives up when a call would. */
  async take(deadline: Deadline): Promise<T> {
    this.#check(deadline);
    if (this.#items.length > 0) {
      return this.#items.pop() as T;
    }
    const waiter: Waiter<T> = { notifier: new Notifier(), served: [] };
    this.#waiters.add(waiter);
    try {
      while (waiter.served.length === 0) {
        await this.#dispatcher.untilUp(deadline);
        this.#check(deadline);
        if (waiter.served.length === 0) {
          await deadline.sleep([waiter.notifier, this.#dispatcher.changed]);
        }
      }
      return waiter.served.pop() as T;
    } finally {
      this.#waiters.delete(waiter);
      for (const unwanted of waiter.served) {
        this.put(unwanted);
      }
    }
  }

  put(item: T): void {
    const [first] = this.#waiters;
    if (first) {
      this.#waiters.delete(first);
      first.served.push(item);
      first.notifier.notify();
    } else if (this.#closed) {
      this.#dispose(item);
    } else {
      this.#items.push(item);
    }
  }

  /** Fails those that wait. Each item goes to `dispose`, now or when it is put back. */
  close(why: TensorLeaseError, dispose: (item: T) => void): void {
    if (this.#closed) {
      return;
    }
    this.#closed = why;
    this.#dispose = dispose;
    for (const waiter of this.#waiters) {
      waiter.notifier.notify();
    }
    this.#waiters.clear();
    this.#items.splice(0).forEach(dispose);
  }

  #check(deadline: Deadline): void {
    if (this.#closed) {
      throw this.#closed;
    }
    deadline.check();
  }
}
