// gRPC's standard health service. It says whether the daemon serves; Ready says whether Triton
// does. gRPC has one built in, but that starts threads which would poll beside the completion
// thread.
#pragma once

#include <string_view>

#include "api/duplex_call.h"

namespace tensorlease::daemon {

// `method` is "Check" or "Watch".
void ServeHealth(std::string_view method, DuplexCall& call, std::string_view request);

}  // namespace tensorlease::daemon
