import { pb } from "./wire.js";

type WithoutPrefix<Name> = Name extends `REASON_${infer Rest}` ? Rest : never;

/** Why a call failed, such as `"OVERLOADED"`. `tensorlease.proto` explains each. */
export type Reason = WithoutPrefix<keyof typeof pb.Reason>;

/** Whether the model ran for a request that failed. With `"UNKNOWN"` it may have, or may yet. */
export type Outcome = "NOT_RUN" | "RAN" | "UNKNOWN";

type Details = Partial<Omit<TensorLeaseError, keyof Error | "reason">> & { cause?: unknown };

/** Every failure of this library. Its message is for people; programs look at `reason`. */
export class TensorLeaseError extends Error {
  override readonly name = "TensorLeaseError";
  readonly reason: Reason;
  readonly outcome: Outcome;
  /** Whether a retry may succeed. A retry is safe if `outcome` is `"NOT_RUN"`. */
  readonly retryable: boolean;
  /** The tensor at fault, if there is one. */
  readonly tensor?: string;
  /** For `"OUTPUT_TOO_SMALL"`, the bytes that the output needs. */
  readonly neededByteSize?: number;
  /** Triton's message, if the error came from Triton. */
  readonly upstreamMessage?: string;
  /** @internal The request can touch no memory any more. */
  readonly settled: boolean;

  /** @internal */
  constructor(reason: Reason, message: string, details: Details = {}) {
    super(message, details.cause === undefined ? undefined : { cause: details.cause });
    this.reason = reason;
    this.outcome = details.outcome ?? "NOT_RUN";
    this.retryable = details.retryable ?? (reason === "TIMEOUT" || reason === "DAEMON_UNAVAILABLE");
    this.tensor = details.tensor;
    this.neededByteSize = details.neededByteSize;
    this.upstreamMessage = details.upstreamMessage;
    this.settled = details.settled ?? this.outcome !== "UNKNOWN";
  }
}

/** A copy of an error, with another outcome. */
export function after(outcome: Outcome, error: TensorLeaseError): TensorLeaseError {
  const details = { ...error, cause: error.cause, outcome, settled: undefined };
  return new TensorLeaseError(error.reason, error.message, details);
}

export function errorFromWire(wire: pb.Error = pb.Error.create()): TensorLeaseError {
  const reason = (pb.Reason[wire.reason] ?? "REASON_UNSPECIFIED").slice("REASON_".length) as Reason;
  const outcomes: Outcome[] = ["NOT_RUN", "NOT_RUN", "RAN", "UNKNOWN"];
  return new TensorLeaseError(reason, wire.message, {
    outcome: outcomes[wire.outcome] ?? "UNKNOWN",
    retryable: wire.retryable,
    tensor: wire.tensor || undefined,
    neededByteSize: Number(wire.neededByteSize) || undefined,
    upstreamMessage: wire.upstreamMessage || undefined,
    settled: wire.settled,
  });
}

export function invalid(message: string): TensorLeaseError {
  return new TensorLeaseError("INVALID_REQUEST", message);
}

export function mismatch(tensor: string, problem: string): TensorLeaseError {
  const message = `tensor ${JSON.stringify(tensor)} ${problem}`;
  return new TensorLeaseError("TENSOR_MISMATCH", message, { tensor });
}

/** `lack` reads as `model "x" has no input`. */
export function unknownTensor(lack: string, tensor: string, known: string[]): TensorLeaseError {
  const message = `${lack} ${JSON.stringify(tensor)}. It has: ${JSON.stringify(known)}`;
  return new TensorLeaseError("TENSOR_UNKNOWN", message, { tensor });
}

/** Whether a call failed before the model ran, and if reasons are given, for one of them. */
export function isRefusal(error: unknown, ...reasons: Reason[]): error is TensorLeaseError {
  if (!(error instanceof TensorLeaseError) || error.outcome !== "NOT_RUN") {
    return false;
  }
  return reasons.length === 0 || reasons.includes(error.reason);
}
