#pragma once

#include "base/result.h"
#include "config/config.h"

namespace tensorlease::daemon {

// Runs the daemon until SIGTERM or SIGINT. Fails if it cannot start. On SIGUSR2 it leaves its
// host leases to the next daemon, and ends the process itself.
Result<> Serve(const Config& config);

}  // namespace tensorlease::daemon
