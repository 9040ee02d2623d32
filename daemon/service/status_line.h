#pragma once

#include <string>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// "Triton at localhost:8001 is ready; 3 sessions, 12 leases, 96 MiB of 2 GiB".
std::string StatusLine(const v1::GetStatusResponse& status);

}  // namespace tensorlease::daemon
