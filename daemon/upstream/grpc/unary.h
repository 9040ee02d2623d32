#pragma once

#include "upstream/submission.h"

namespace tensorlease::daemon {

// Sends a request as a gRPC call of its own. Returns a task that cancels the call.
Task InferOverGrpc(Scheduler& scheduler, GrpcClient& client, const Submission& submission,
                   ReplySink sink);

}  // namespace tensorlease::daemon
