#pragma once

#include <string>

#include "api/transport/grpc/call.h"
#include "broker/broker.h"

namespace tensorlease::daemon {

// Serves Triton's six calls about shared memory, from the session's own names. Returns false if the
// method is none of them.
bool ServeRegionCall(Broker& broker, const Session& session, const std::string& method,
                     const GrpcCallPtr& call, const std::string& request);

}  // namespace tensorlease::daemon
