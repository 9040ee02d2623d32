#pragma once

#include <string>
#include <vector>

#include "config/config.h"

namespace tensorlease::daemon {

// The paths, such as "upstream.address", of the keys whose values differ, or whose files do.
std::vector<std::string> ChangedKeys(Config before, Config after);

}  // namespace tensorlease::daemon
