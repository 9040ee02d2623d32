// gRPC's standard reflection service, by which tools such as grpcurl work without a .proto.
#pragma once

#include "api/transport/grpc/call.h"

namespace tensorlease::daemon {

void ServeReflection(const GrpcCallPtr& call);

}  // namespace tensorlease::daemon
