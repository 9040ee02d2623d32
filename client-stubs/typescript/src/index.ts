/**
 * The client of the tensorlease daemon: inference on NVIDIA Triton through shared memory, with
 * nothing to clean up after a crash. Start with {@link connect}.
 *
 * @module
 */

export { type Client, type ConnectOptions, connect } from "./client.js";
export type { CallOptions } from "./deadline.js";
export { DEFAULT_SOCKET } from "./default-socket.js";
export { type Outcome, type Reason, TensorLeaseError } from "./errors.js";
export type { Lease, LeaseInferOptions, Location } from "./lease.js";
export type { Model, ModelInfo, TensorSpec } from "./model.js";
export type { InferOptions, LayoutOptions, Parameter, RequestOptions } from "./options.js";
export type { Pool } from "./pool.js";
export type { Result } from "./result.js";
export type { Sequence, SequenceOptions, StepOptions } from "./sequence.js";
export type { DataOf, DataType, Input, InputData, Inputs, Tensor, TypedArray } from "./tensor.js";
