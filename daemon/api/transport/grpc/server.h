// Serves the API over gRPC, with standard health checks, reflection and Triton's own API.
//
// It speaks HTTP/2 on the loop itself. gRPC's own server does not identify the calling process, and
// its hand-offs between threads cost more than a small inference.
#pragma once

#include "api/inference.h"
#include "api/transport/connection.h"
#include "api/transport/router.h"

namespace tensorlease::daemon {

void ServeGrpc(Connections& connections, const Router& router, InferenceContext& context, Fd socket,
               const Peer& peer);

}  // namespace tensorlease::daemon
