// Counts the memory that one connection's calls hold.
//
// When a connection holds too much, its next request waits until one of its calls ends. But those
// calls may be waiting for that very request. So if none ends for a while, the connection counts as
// stuck, and its requests are read again and refused.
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
  // Call this once MustWait has returned false. It fails if there is still no room.
  Result<> CheckRoom(uint64_t limit) const;

  void NoteFreed();

 private:
  Task wake_ = [] {};
  // Set from the first wait until something is freed.
  Timer stuck_timer_;
  bool is_stuck_ = false;
};

}  // namespace tensorlease::daemon
