#pragma once

#include "api/inference.h"
#include "api/transport/grpc/call.h"

namespace tensorlease::daemon {

// Serves Triton's ModelStreamInfer. Each request goes to the broker on its own. As with Triton,
// ordinary models are answered in the order of their requests, decoupled ones as their responses
// come, and an error is a message, unless the header `triton_grpc_error` asks that a model's
// end the stream.
void ServeInferStream(InferenceContext& context, const GrpcCallPtr& call);

}  // namespace tensorlease::daemon
