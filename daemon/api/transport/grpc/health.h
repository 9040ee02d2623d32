// gRPC's standard health service. It says whether the daemon serves; Ready says whether Triton
// does.
#pragma once

#include <string_view>

#include "api/transport/grpc/call.h"

namespace tensorlease::daemon {

// `method` is "Check" or "Watch".
void ServeHealth(std::string_view method, const GrpcCallPtr& call);

}  // namespace tensorlease::daemon
