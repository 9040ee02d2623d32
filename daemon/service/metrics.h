#pragma once

#include <memory>
#include <string>

#include "base/loop.h"

namespace tensorlease::daemon {

// What Prometheus is told, in its text format. It all comes from a brief status, so the two never
// disagree, and no label can name a session, a user or a lease.
std::string MetricsOf(v1::GetStatusResponse status);

// Serves /metrics at "host:port", for as long as the result lives. It runs on the loop, so a daemon
// that hangs fails its scrapes.
Result<std::unique_ptr<Subscription>> ServeMetrics(Loop& loop, const std::string& address,
                                                   Function<v1::GetStatusResponse()> report);

}  // namespace tensorlease::daemon
