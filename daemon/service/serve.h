#pragma once

#include <functional>

#include "base/result.h"
#include "config/config.h"

namespace tensorlease::daemon {

// Reads the settings anew. It is called on a worker thread.
using ConfigSource = std::function<Result<Config>()>;

// Runs the daemon until SIGTERM or SIGINT. Fails if it cannot start. On SIGUSR2 it leaves its
// host leases to the next daemon, and ends the process itself. On SIGHUP it calls `reload`.
Result<> Serve(const Config& config, ConfigSource reload);

}  // namespace tensorlease::daemon
