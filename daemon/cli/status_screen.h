#pragma once

#include <string>

#include "cli/status_filter.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

struct StatusView {
  // The filter does not affect the verdict, which covers the whole daemon.
  SessionFilter filter;
  // Otherwise long tables are cut to the rows that matter most.
  bool all_rows = false;
};

// The verdict, then the upstream, memory, models, sessions, leases and events.
std::string FormatStatus(const v1::GetStatusResponse& status, const StatusView& view = {});

}  // namespace tensorlease::daemon
