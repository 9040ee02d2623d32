#pragma once

#include "api/inference.h"
#include "api/transport/grpc/call.h"

namespace tensorlease::daemon {

// Serves Triton's ModelStreamInfer, submitting each request to the broker separately. As with
// Triton, ordinary models are answered in request order, and decoupled ones as their responses
// arrive. An error is sent as a message, unless the header `triton_grpc_error` asks for a model's
// error to end the stream.
void ServeInferStream(InferenceContext& context, const GrpcCallPtr& call);

}  // namespace tensorlease::daemon
