#pragma once

#include <string>

#include "api/call.h"
#include "base/loop.h"
#include "broker/broker.h"

namespace tensorlease::daemon {

// Opens a session that lasts until `call` is abandoned or its process exits, and sends the
// session's events down that call. The process is watched as well as the call because a forked
// child keeps the connection open.
void AnchorSession(Loop& loop, Broker& broker, const CallPtr& call, const std::string& name);

}  // namespace tensorlease::daemon
