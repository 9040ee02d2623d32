// Serves the API over gRPC, with standard health checks, reflection and Triton's own API.
//
// It speaks HTTP/2 on the loop itself. gRPC's own server does not identify the calling process, and
// its hand-offs between threads cost more than a small inference.
#pragma once

#include "api/transport/connection.h"
#include "api/transport/grpc/call.h"
#include "api/transport/router.h"

namespace tensorlease::daemon {

void ServeGrpc(Connections& connections, const Router& router, Fd socket, const Peer& peer);

// gRPC's health service says whether the daemon serves. Ready says whether Triton does.
void ServeHealth(bool watching, const GrpcCallPtr& call);
// With gRPC's reflection service, tools such as grpcurl work without a .proto.
void ServeReflection(const GrpcCallPtr& call);

}  // namespace tensorlease::daemon
