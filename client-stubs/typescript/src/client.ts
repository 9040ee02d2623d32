import { basename } from "node:path";
import { type CallOptions, Deadline, LONGEST_TIMER } from "./deadline.js";
import { defaultSocket } from "./default-socket.js";
import { errorFromWire, isRefusal, type TensorLeaseError } from "./errors.js";
import { Model } from "./model.js";
import { ModelHandle } from "./model-handle.js";
import { micros } from "./options.js";
import { SessionKeeper } from "./session-keeper.js";
import { methods } from "./wire.js";

const RECONNECT_WAIT_MILLISECONDS = 10_000;
const MOST_IDLE_BYTES = 512 << 20;
const MOST_IDLE_TIME_MILLISECONDS = 10_000;
const READY_WAIT_MILLISECONDS = 60_000;

/** A client's settings. Times are in milliseconds; `signal` and `timeout` bound only `connect`. */
export interface ConnectOptions extends CallOptions {
  /** The path of the daemon's socket. */
  socket?: string;
  /** Shown by `tensorlease status`. By default the script's name. */
  name?: string;
  /** Waits for the daemon and for Triton. Otherwise the daemon must be up, and Triton need not be. */
  wait?: boolean;
  /** How long a call waits for the next daemon, if this one goes. By default 10 seconds. */
  reconnectWait?: number;
  /** How many bytes of closed leases are kept for reuse. By default 512 MiB. */
  warmBytes?: number;
  /** How long closed leases are kept, unless memory runs short. By default 10 seconds. */
  warmTime?: number;
}

/**
 * Opens a session, which lasts until it is closed or the process exits in any way. It keeps Node
 * alive only while a call is waiting.
 *
 * The client reconnects by itself. If the daemon was handed over or killed, host leases and
 * sequences keep working. If it was stopped and started, models and pools keep working, but leases
 * fail with `"LEASE_LOST"`. A request that the old daemon may have received fails with
 * `"DAEMON_UNAVAILABLE"` and the outcome `"UNKNOWN"`. Other calls wait for the new daemon.
 */
export async function connect(options: ConnectOptions = {}): Promise<Client> {
  const deadline = new Deadline(options);
  const keeper = new SessionKeeper({
    socket: options.socket || process.env.TENSORLEASE_SOCKET || defaultSocket(),
    name: options.name || basename(process.argv[1] ?? process.title),
    reconnectWait: options.reconnectWait ?? RECONNECT_WAIT_MILLISECONDS,
    warmBytes: options.warmBytes ?? MOST_IDLE_BYTES,
    warmTime: Math.min(options.warmTime ?? MOST_IDLE_TIME_MILLISECONDS, LONGEST_TIMER),
  });
  try {
    await keeper.dispatcher.opened(deadline, options.wait ?? false);
    if (options.wait) {
      await untilReady(keeper, "", "", deadline);
    }
  } catch (error) {
    await keeper.close();
    throw error;
  }
  return new Client(keeper);
}

/** A session with the daemon. */
export class Client {
  readonly #keeper: SessionKeeper;

  /** @internal */
  constructor(keeper: SessionKeeper) {
    this.#keeper = keeper;
  }

  /** A loaded model, by default in the version that Triton picks. `wait` waits for it to load. */
  async model(
    name: string,
    options: CallOptions & { version?: string | number; wait?: boolean } = {},
  ): Promise<Model> {
    const deadline = new Deadline(options);
    const handle = new ModelHandle(this.#keeper, name, String(options.version ?? ""));
    if (options.wait) {
      await untilReady(this.#keeper, name, handle.version, deadline);
    }
    await handle.describe(deadline);
    return new Model(handle);
  }

  /** Whether Triton is ready, or with `model`, whether that is. */
  async ready(
    options: CallOptions & { model?: string; version?: string | number } = {},
  ): Promise<boolean> {
    const request = {
      model: options.model ?? "",
      version: String(options.version ?? ""),
      waitUs: 0n,
      strict: false,
    };
    return (await this.#keeper.dispatcher.ask(methods.ready, request, new Deadline(options))).ready;
  }

  /** Ends the session, with all its leases, sequences and calls. Results stay valid. */
  close(): Promise<void> {
    return this.#keeper.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** If the time runs out, the error says what was not ready. */
async function untilReady(
  keeper: SessionKeeper,
  model: string,
  version: string,
  deadline: Deadline,
): Promise<void> {
  let obstacle: TensorLeaseError | undefined;
  for (;;) {
    const request = {
      model,
      version,
      waitUs: obstacle ? micros("wait", READY_WAIT_MILLISECONDS) : 0n,
      strict: false,
    };
    const response = await keeper.dispatcher
      .ask(methods.ready, request, deadline)
      .catch((error) => {
        throw (isRefusal(error, "TIMEOUT") && obstacle) || error;
      });
    if (response.ready) {
      return;
    }
    obstacle = errorFromWire(response.obstacle);
  }
}
