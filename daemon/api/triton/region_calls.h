#pragma once

#include <string>
#include <string_view>

#include "api/transport/duplex_call.h"
#include "broker/broker.h"

namespace tensorlease::daemon {

// Serves Triton's six calls about shared memory, from the session's own names. Returns false if the
// method is none of them.
bool ServeRegionCall(Broker& broker, const Session& session, const std::string& method,
                     const DuplexCallPtr& call, std::string_view request);

}  // namespace tensorlease::daemon
