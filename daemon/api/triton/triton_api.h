// Triton's own gRPC API on the daemon's socket, so that existing programs need only a new address.
// The calling process is the session. Calls about shared memory and inference are translated onto
// the broker; all others go to Triton as they came.
#pragma once

#include <string>

#include "api/inference.h"
#include "api/transport/grpc/call.h"

namespace tensorlease::daemon {

// `method` is the bare name. Nothing has been received on the call yet.
void ServeTritonApi(InferenceContext& context, const std::string& method, const GrpcCallPtr& call);

}  // namespace tensorlease::daemon
