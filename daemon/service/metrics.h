#pragma once

#include <string>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// What Prometheus is told, in its text format. It all comes from a brief status, so the two never
// disagree, and no label can name a session, a user or a lease.
std::string MetricsOf(v1::GetStatusResponse status);

}  // namespace tensorlease::daemon
