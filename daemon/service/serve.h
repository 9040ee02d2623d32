#pragma once

#include "base/result.h"
#include "config/config.h"
#include "service/live_config.h"

namespace tensorlease::daemon {

// Runs the daemon until SIGTERM or SIGINT. Fails if it cannot start. On SIGUSR2 it leaves its
// host leases to the next daemon, and ends the process itself. On SIGHUP it calls `reload`.
Result<> Serve(const Config& config, ConfigSource reload);

}  // namespace tensorlease::daemon
