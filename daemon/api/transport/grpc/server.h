// The service over gRPC, with standard health checks, reflection and Triton's own API.
//
// It speaks HTTP/2 on the loop itself. gRPC's own server would not say who is calling, and takes
// each call on a thread of its own, from which the hand-offs cost more than Triton's whole answer.
#pragma once

#include "api/inference.h"
#include "api/transport/connection.h"
#include "api/transport/router.h"

namespace tensorlease::daemon {

void ServeGrpc(Connections& connections, const Router& router, InferenceContext& context, Fd socket,
               const Peer& peer);

}  // namespace tensorlease::daemon
