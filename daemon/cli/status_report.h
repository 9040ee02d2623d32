// What an operator should conclude from a status, and the screen that shows it.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/text.h"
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

// Why the daemon is degraded, who is to blame and what to do; or nothing if it is healthy.
std::optional<std::string> FindProblem(const v1::GetStatusResponse& status);

// What deserves attention, although clients are served.
std::vector<std::string> FindWarnings(const v1::GetStatusResponse& status);

// The models that are stuck, then those that are failing, then the sessions that fail on models
// that serve others well. Each names who suffers, and what to do.
std::vector<std::string> FindRequestProblems(const v1::GetStatusResponse& status);

inline uint64_t BytesInUse(const v1::MemoryStatus& memory) {
  return memory.leased_bytes() + memory.draining_bytes();
}

inline std::string Age(uint64_t millis) {
  return millis < 1000 ? "<1s" : FormatDuration(std::chrono::seconds(millis / 1000));
}

// "GPU-3f2a5c1e": enough of a UUID to find it in the table of memory.
inline std::string ShortMemoryName(const std::string& name) {
  return name.substr(0, name.find('-', std::string_view("GPU-").size()));
}

// Names need not be unique, so the id is always shown.
inline std::string SessionLabel(uint64_t id, const std::string& name) {
  return name.empty() ? fmt::format("#{}", id) : fmt::format("#{} {}", id, name);
}

}  // namespace tensorlease::daemon
