// What earlier daemons left: which of it this one adopts, and which it sweeps.
//
// Files and regions with the instance's prefix are this daemon's, unless a daemon of another user
// has the same prefix. So are those of each run on its socket, whatever the instance was called
// then. The saved state lists those runs for as long as Triton may have a region of theirs.
#pragma once

#include <set>
#include <string>

#include "base/lock_file.h"
#include "broker/journal.h"
#include "broker/upstream.h"

namespace tensorlease::daemon {

class EarlierRuns {
 public:
  // `prefix_lock` is the lock on the instance that `run_prefix` starts with.
  EarlierRuns(const std::string& run_prefix, const LockFile& prefix_lock);

  // Takes what the last daemon saved, and returns it as this one is to adopt and save it. Removes
  // each file that is no lease's, and gives the others this instance's prefix.
  SavedItems TakeOver(SavedItems items);

  // Of all that Triton has, the regions of this run and of earlier ones.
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
