#pragma once

#include <set>
#include <string>

#include "base/lock_file.h"
#include "base/result.h"

namespace tensorlease::daemon {

// What the names of one daemon's files and regions start with, the same from run to run. No
// daemon's prefix starts with another's.
std::string RegionPrefix(const std::string& instance, const std::string& socket);

// Takes the lock that keeps our user's other daemons off the names with this prefix.
Result<LockFile> ClaimPrefix(const std::string& prefix);

enum class Owners : uint8_t { kOurUser, kAny };

// The names in /dev/shm that have this prefix, but for those of its lock.
std::set<std::string> ListFiles(const std::string& prefix, Owners owners);

void RemoveLeftovers(const std::set<std::string>& names);
bool RenameFile(const std::string& old_name, const std::string& new_name);

}  // namespace tensorlease::daemon
