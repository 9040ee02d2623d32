// What an operator should conclude from a status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// Why the daemon is degraded, who is to blame and what to do; or nothing if it is healthy.
std::optional<std::string> FindProblem(const v1::GetStatusResponse& status);

// What deserves attention, although clients are served.
std::vector<std::string> FindWarnings(const v1::GetStatusResponse& status);

}  // namespace tensorlease::daemon
