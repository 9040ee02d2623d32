#pragma once

#include <memory>
#include <string>

#include "base/loop.h"

namespace tensorlease::daemon {

// Serves /metrics at "host:port", for as long as the result lives. It runs on the loop, so a daemon
// that hangs fails its scrapes.
Result<std::unique_ptr<Subscription>> ServeMetrics(Loop& loop, const std::string& address,
                                                   Function<v1::GetStatusResponse()> report);

}  // namespace tensorlease::daemon
