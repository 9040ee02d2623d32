#pragma once

#include <string>

#include "api/transport/grpc/call.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

// Sends a call on to Triton unchanged, and its answer back. Calls that change the server are for
// administrators. A method that the daemon does not know may stream either way.
void PassThrough(Triton& triton, const std::string& method, const GrpcCallPtr& call,
                 std::string first_message);

}  // namespace tensorlease::daemon
