// Inference over Triton's gRPC port. Each function returns a task that cancels its call.
#pragma once

#include "broker/upstream.h"
#include "upstream/grpc_client.h"

namespace tensorlease::daemon {

Task InferOverGrpc(Scheduler& scheduler, GrpcClient& client, const Submission& submission,
                   Done<v1::InferResponse> done);

// Each request has a stream of its own: on a shared one, it could be neither cancelled nor slowed
// without the others. It is cancelled only in a moment when that is safe.
Task StreamOverGrpc(Scheduler& scheduler, GrpcClient& client, const Submission& submission,
                    ResponseSink sink, Done<> done);

}  // namespace tensorlease::daemon
