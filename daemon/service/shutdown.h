// The order in which the daemon's parts stop. Each function runs the loop while it waits.
#pragma once

#include "api/context.h"
#include "api/transport/server.h"

namespace tensorlease::daemon {

// Returns false if the limit passes before the condition holds.
bool RunUntil(Loop& loop, Function<bool()> condition, Duration limit);

// Ends everything. The parts can then be destroyed.
void StopServing(ApiContext& api, Server& server);

// Returns when the next daemon can take over. The process must then exit at once: any destructor
// would undo what that daemon is to find.
void PrepareHandOver(ApiContext& api, Server& server);

}  // namespace tensorlease::daemon
