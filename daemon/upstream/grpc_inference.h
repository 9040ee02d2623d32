// Inference over Triton's gRPC port. Each function returns a task that cancels its call.
#pragma once

#include "broker/upstream.h"
#include "upstream/grpc_client.h"

namespace tensorlease::daemon {

Task InferOverGrpc(GrpcClient& client, const Submission& submission, Done<v1::InferResponse> done);

// Each request has a stream of its own: on a shared one, it could be neither cancelled nor slowed
// without the others.
Task StreamOverGrpc(GrpcClient& client, const Submission& submission, ResponseSink sink,
                    Done<> done);

}  // namespace tensorlease::daemon
