// The direct lane: the service in the framing of lane.proto, served on the loop itself.
#pragma once

#include "api/transport/connection.h"
#include "api/transport/router.h"

namespace tensorlease::daemon {

void ServeLane(Connections& connections, const Router& router, Fd socket, const Peer& peer);

}  // namespace tensorlease::daemon
