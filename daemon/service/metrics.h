#pragma once

#include <memory>
#include <string>

#include "base/fd.h"
#include "base/loop.h"

namespace tensorlease::daemon {

// Listens at "host:port". If the address is empty, so is the descriptor.
Result<Fd> OpenMetricsPort(const std::string& address);

// Serves /metrics for as long as the result lives. It runs on the loop, so a daemon that hangs
// fails its scrapes. All figures come from a brief status, so the two never disagree, and no label
// can name a session, a user or a lease.
std::unique_ptr<Subscription> ServeMetrics(Loop& loop, const std::string& address, Fd port,
                                           Function<v1::GetStatusResponse()> report);

}  // namespace tensorlease::daemon
