#pragma once

#include <set>
#include <string>

#include "base/lock_file.h"
#include "base/result.h"

namespace tensorlease::daemon {

// What the names of one daemon's files and regions start with, the same from run to run. No
// daemon's prefix starts with another's.
std::string RegionPrefix(const std::string& instance, const std::string& socket);

// Takes the lock that makes the names with this prefix ours.
Result<LockFile> ClaimPrefix(const std::string& prefix);

// Removes the files with this prefix that an earlier run left, but for the lock and those named.
void RemoveLeftovers(const std::string& prefix, const std::set<std::string>& kept);

}  // namespace tensorlease::daemon
