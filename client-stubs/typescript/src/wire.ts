/** The generated messages and methods, under short names. */

import { TensorLeaseServiceService } from "./generated/tensorlease/v1/tensorlease.js";

export * as pb from "./generated/tensorlease/v1/tensorlease.js";

export const methods = TensorLeaseServiceService;

/** One of {@link methods}. */
export interface Method<Request, Response> {
  path: string;
  requestSerialize: (request: Request) => Buffer;
  responseDeserialize: (bytes: Buffer) => Response;
}
