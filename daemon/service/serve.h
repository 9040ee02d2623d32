#pragma once

#include "base/result.h"
#include "config/config.h"

namespace tensorlease::daemon {

// Runs the daemon until SIGTERM or SIGINT. Fails if it cannot start.
Result<> Serve(const Config& config);

}  // namespace tensorlease::daemon
