#pragma once

#include <string>

#include "cli/status_filter.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

struct StatusView {
  // The verdict is the whole daemon's, whatever this picks.
  SessionFilter filter;
  // Otherwise long tables are cut to the rows that matter most.
  bool all_rows = false;
};

// The verdict, then the upstream, memory, models, sessions, leases and events.
std::string FormatStatus(const v1::GetStatusResponse& status, const StatusView& view = {});

}  // namespace tensorlease::daemon
