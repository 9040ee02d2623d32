// Claims this instance's names, and decides which leftovers of earlier daemons to adopt or remove.
//
// Files and regions with this instance's prefix are ours, unless another user's daemon has the same
// prefix. So are those of every earlier run on this socket, whatever its instance name was. The
// saved state lists those runs for as long as Triton may have one of their regions.
#pragma once

#include <set>
#include <string>

#include "base/lock_file.h"
#include "base/region_name.h"
#include "broker/journal.h"
#include "broker/upstream.h"

namespace tensorlease::daemon {

// What the names of one daemon's files and regions start with, the same from run to run. No
// daemon's prefix starts with another's.
std::string RegionPrefix(const std::string& instance, const std::string& socket);

// Takes the lock that keeps our user's other daemons off the names with this prefix.
Result<LockFile> ClaimPrefix(const std::string& prefix);

class EarlierRuns {
 public:
  // `prefix_lock` is the lock on the instance that `run_prefix` starts with.
  EarlierRuns(const std::string& run_prefix, const LockFile& prefix_lock)
      : prefix_(InstancePrefixOf(run_prefix)),
        prefix_lock_(prefix_lock),
        runs_in_use_{run_prefix} {}

  // Takes the last daemon's state, and returns the state to adopt. Removes the files that belong to
  // no lease, and renames the others to this instance's prefix.
  SavedItems TakeOver(SavedItems items);

  // Filters Triton's list down to the regions of this run and of earlier ones.
  RegionList SelectOwn(RegionList listed, Journal& journal);

 private:
  // Fails if the state is that of a daemon that still runs.
  Result<> TakeOverFromInstance(const std::string& old_prefix, SavedItems& items);

  std::string prefix_;
  const LockFile& prefix_lock_;
  // The prefix of each run whose regions are ours.
  std::set<std::string> runs_;
  // Those that this daemon registers regions under: its own, and its adopted leases'.
  std::set<std::string> runs_in_use_;
};

}  // namespace tensorlease::daemon
