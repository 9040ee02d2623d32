#pragma once

#include <optional>
#include <string>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// Why the daemon is degraded, or nothing if it is healthy.
std::optional<std::string> FindProblem(const v1::GetStatusResponse& status);

// The verdict, then the upstream, memory, sessions and leases.
std::string FormatStatus(const v1::GetStatusResponse& status);

}  // namespace tensorlease::daemon
