#pragma once

#include <prometheus/metric_family.h>

#include <vector>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// What Prometheus is told. It all comes from a brief status, so the two never disagree, and no
// label can name a session, a user or a lease.
std::vector<prometheus::MetricFamily> MetricsOf(const v1::GetStatusResponse& status);

}  // namespace tensorlease::daemon
