#pragma once

#include <string>

#include "broker/memory.h"

namespace tensorlease::daemon {

// Why Triton refused to register a region, and the fix. Its own words seldom name either.
std::string Diagnose(const std::string& text, const RegionAddress& address);

}  // namespace tensorlease::daemon
