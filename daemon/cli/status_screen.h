#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// Picks the sessions that match one entry of each set that is not empty.
struct SessionFilter {
  std::set<uint32_t> pids;
  std::set<uint32_t> uids;
  // Names, and numbers with or without their '#'.
  std::set<std::string> sessions;

  bool PicksAll() const { return pids.empty() && uids.empty() && sessions.empty(); }

  // The status with only the picked sessions, their leases and their events.
  v1::GetStatusResponse Apply(v1::GetStatusResponse status) const;
};

struct StatusView {
  // The filter does not affect the verdict, which covers the whole daemon.
  SessionFilter filter;
  // Otherwise long tables are cut to the rows that matter most.
  bool all_rows = false;
};

// The verdict, then the upstream, memory, models, sessions, leases and events.
std::string FormatStatus(const v1::GetStatusResponse& status, const StatusView& view = {});

}  // namespace tensorlease::daemon
