// The memory that the calls of one connection take up, and the rule for one that holds too much.
//
// Such a connection is slowed: its next request waits until one of its calls ends. But those calls
// may be waiting for that very request. So if none ends for a while, the connection is stuck, and
// its requests are taken again, to be refused.
#pragma once

#include <cstdint>

#include "base/scheduler.h"
#include "broker/quota/account.h"

namespace tensorlease::daemon {

class HeldBytes final : public Account {
 public:
  // `wake` runs when it is time to ask MustWait again, perhaps within a call's destructor.
  void WakeWith(Task wake) { wake_ = std::move(wake); }

  bool MustWait(Scheduler& scheduler, uint64_t limit);
  // For a request that waits no longer.
  Result<> CheckRoom(uint64_t limit) const;

  void NoteFreed();

 private:
  Task wake_ = [] {};
  // Set from the first wait until something is freed.
  Timer stuck_timer_;
  bool is_stuck_ = false;
};

}  // namespace tensorlease::daemon
