/** The gRPC connection, and what its failures mean. */

import type { Socket } from "node:net";
import { resolve } from "node:path";
import * as grpc from "@grpc/grpc-js";
import type { Deadline } from "./deadline.js";
import { after, errorFromWire, invalid, TensorLeaseError } from "./errors.js";
import { type Method, pb } from "./wire.js";

export const RETRY_PAUSE_MILLISECONDS = 50;

const HINTS: Record<string, string> = {
  ENOENT: "no such file. Start `tensorlease serve`, or set TENSORLEASE_SOCKET to its socket",
  ECONNREFUSED: "connection refused. The daemon is not running. Start `tensorlease serve`",
  EACCES: "permission denied. Add this user to the group that owns the socket",
};

/**
 * Insecure credentials that also unref the socket, so that Node can exit. grpc-js keeps Node alive
 * while any call is open, and a session always is. It exposes its socket only to credentials.
 */
class UnrefCredentials extends grpc.ChannelCredentials {
  socket: Socket | undefined;

  _isSecure(): boolean {
    return false;
  }

  _equals(other: grpc.ChannelCredentials): boolean {
    return other === this;
  }

  _createSecureConnector(): grpc.experimental.SecureConnector {
    return {
      connect: async (socket) => {
        this.socket = socket.unref();
        socket.ref = () => socket;
        return { socket, secure: false };
      },
      waitForReady: async () => {},
      getCallCredentials: () => grpc.CallCredentials.createEmpty(),
      destroy: () => {},
    };
  }
}

/** A streaming call. */
export interface Replies<Response> extends AsyncIterableIterator<Response> {
  /** Says how the call ended, whether or not its replies were read. */
  ended: Promise<TensorLeaseError | undefined>;
  cancel(): void;
}

export class Connection {
  readonly #path: string;
  readonly #credentials = new UnrefCredentials();
  readonly #client: grpc.Client;
  #closed: TensorLeaseError | undefined;

  constructor(path: string) {
    this.#path = path;
    this.#client = new grpc.Client(
      `unix://${resolve(path.replace(/^unix:/, ""))}`,
      this.#credentials,
      {
        "grpc.max_receive_message_length": -1,
        "grpc.initial_reconnect_backoff_ms": RETRY_PAUSE_MILLISECONDS,
        "grpc.max_reconnect_backoff_ms": RETRY_PAUSE_MILLISECONDS,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.enable_channelz": 0,
        "grpc.enable_http_proxy": 0,
        "grpc-node.flow_control_window": 1 << 20,
      },
    );
  }

  unary<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
    deadline: Deadline,
  ): Promise<Response> {
    return new Promise((resolve, reject) => {
      this.#checkOpen();
      const call = this.#client.makeUnaryRequest(
        method.path,
        method.requestSerialize,
        method.responseDeserialize,
        request,
        { deadline: deadline.at },
        (error, response) => {
          stop();
          if (error) {
            reject(this.#explain(error, deadline));
          } else {
            resolve(response as Response);
          }
        },
      );
      const stop = deadline.watch(() => call.cancel());
    });
  }

  stream<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
    deadline: Deadline,
  ): Replies<Response> {
    this.#checkOpen();
    const call = this.#client.makeServerStreamRequest(
      method.path,
      method.requestSerialize,
      method.responseDeserialize,
      request,
      { deadline: deadline.at },
    );
    const cancel = () => call.cancel();
    const stop = deadline.watch(cancel);
    const ended = new Promise<TensorLeaseError | undefined>((resolve) => {
      call.on("error", () => {}); // The status says the same.
      call.on("status", (status) => {
        stop();
        resolve(status.code === grpc.status.OK ? undefined : this.#explain(status, deadline));
      });
    });
    async function* read(): AsyncGenerator<Response> {
      try {
        yield* call;
      } catch (error) {
        throw (await ended) ?? error;
      }
    }
    return Object.assign(read(), { ended, cancel });
  }

  /** Ends every call with this error. */
  close(why: TensorLeaseError): void {
    this.#closed = why;
    this.#client.close();
    this.#credentials.socket?.destroy();
  }

  #checkOpen(): void {
    if (this.#closed) {
      throw this.#closed;
    }
  }

  #explain(status: grpc.StatusObject, deadline: Deadline): TensorLeaseError {
    const [trailer] = status.metadata.get("tensorlease-error-bin");
    if (trailer instanceof Buffer) {
      return deadline.quoteIn(errorFromWire(pb.Error.decode(trailer)));
    }
    if (status.details.startsWith("No connection established")) {
      const hint = Object.entries(HINTS).find(([code]) => status.details.includes(` ${code} `));
      const problem = hint?.[1] ?? status.details;
      const message = `cannot reach the tensorlease daemon at ${this.#path}: ${problem}`;
      return new TensorLeaseError("DAEMON_UNAVAILABLE", message);
    }
    if (status.details.startsWith("Request message serialization failure")) {
      return invalid(status.details);
    }
    if (status.code === grpc.status.UNIMPLEMENTED) {
      const message = `the server at ${this.#path} does not have this call: ${status.details}`;
      return new TensorLeaseError("METHOD_UNKNOWN", message);
    }
    return after(
      "UNKNOWN",
      deadline.error() ?? this.#closed ?? this.#explainBreak(status, deadline),
    );
  }

  #explainBreak({ code, details }: grpc.StatusObject, deadline: Deadline): TensorLeaseError {
    switch (code) {
      case grpc.status.DEADLINE_EXCEEDED:
        return deadline.timedOut();
      case grpc.status.RESOURCE_EXHAUSTED:
        return new TensorLeaseError("LIMIT_EXCEEDED", `${details}. Give large tensors room`);
      default: {
        const message = `lost the connection to the daemon at ${this.#path}: ${details}`;
        return new TensorLeaseError("DAEMON_UNAVAILABLE", message);
      }
    }
  }
}
