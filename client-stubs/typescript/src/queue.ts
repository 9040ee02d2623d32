import { Bell, type Deadline } from "./deadline.js";
import type { TensorLeaseError } from "./errors.js";
import type { Link } from "./link.js";

interface Waiter<T> {
  bell: Bell;
  /** What it was handed: nothing yet, or one item. */
  served: T[];
}

/** Items that callers take turns with, first come, first served. */
export class Queue<T> {
  readonly #link: Link;
  readonly #items: T[];
  readonly #waiters = new Set<Waiter<T>>();
  #closed: TensorLeaseError | undefined;
  #dispose: (item: T) => void = () => {};

  constructor(link: Link, items: T[]) {
    this.#link = link;
    this.#items = items;
  }

  /** Whether `take` would not wait. */
  get hasItem(): boolean {
    return this.#items.length > 0;
  }

  /** An item may come back only with a daemon's answer, so this gives up when a call would. */
  async take(deadline: Deadline): Promise<T> {
    this.#check(deadline);
    if (this.#items.length > 0) {
      return this.#items.pop() as T;
    }
    const waiter: Waiter<T> = { bell: new Bell(), served: [] };
    this.#waiters.add(waiter);
    try {
      while (waiter.served.length === 0) {
        await this.#link.session(deadline);
        this.#check(deadline);
        if (waiter.served.length === 0) {
          await deadline.sleep([waiter.bell, this.#link.changed]);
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
      first.bell.ring();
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
      waiter.bell.ring();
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
