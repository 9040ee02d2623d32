// gRPC's standard reflection service, by which tools such as grpcurl work without a .proto.
#pragma once

#include "api/transport/duplex_call.h"

namespace tensorlease::daemon {

void ServeReflection(const DuplexCallPtr& call);

}  // namespace tensorlease::daemon
