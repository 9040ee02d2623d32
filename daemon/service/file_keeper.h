// Puts back the locks, the state and the socket's folder when they are deleted, as a logout may do,
// and saves the state once a disk that was full has room. It looks every second.
#pragma once

#include <filesystem>
#include <string>

#include "base/lock_file.h"
#include "base/scheduler.h"
#include "state/state_file.h"

namespace tensorlease::daemon {

struct Locks {
  LockFile& socket;
  LockFile& prefix;
};

class FileKeeper {
 public:
  FileKeeper(Scheduler& scheduler, const std::string& socket, Locks locks, StateFile& state);

  // Checks and restores the files at once.
  void Restore();

 private:
  Scheduler& scheduler_;
  std::filesystem::path folder_;
  std::filesystem::perms folder_mode_ = {};
  Locks locks_;
  StateFile& state_;
  bool failing_ = false;
  Timer next_;
};

}  // namespace tensorlease::daemon
