// What an operator should conclude from a status, and the words for its sessions, times and memory.
#pragma once

#include <fmt/core.h>

#include <optional>
#include <string>
#include <vector>

#include "base/text.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// Why the daemon is degraded, who is to blame and what to do; or nothing if it is healthy.
std::optional<std::string> FindProblem(const v1::GetStatusResponse& status);

// What deserves attention, although clients are served.
std::vector<std::string> FindWarnings(const v1::GetStatusResponse& status);

// The models that are stuck, then those that are failing, then the sessions that fail on models
// that serve others well. Each names who suffers, and what to do.
std::vector<std::string> FindRequestProblems(const v1::GetStatusResponse& status);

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
