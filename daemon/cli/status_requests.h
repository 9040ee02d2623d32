// What a status says of callers whose requests fail or hang.
#pragma once

#include <string>
#include <vector>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// The models that are stuck, then those that are failing, then the sessions that fail on models
// that serve others well. Each names who suffers, and what to do.
std::vector<std::string> FindRequestProblems(const v1::GetStatusResponse& status);

// "7 timed out, 2 cancelled": all but the answered ones.
std::string DescribeEndings(const v1::RequestCounts& counts);

}  // namespace tensorlease::daemon
