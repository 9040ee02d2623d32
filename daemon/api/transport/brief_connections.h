// Tracks connections that were accepted when no descriptor was left for sessions. They can ask for
// health or status, revoke, and learn why they get no session. They are few and are closed soon, so
// there is always room for one more.
#pragma once

#include <cstdint>
#include <list>
#include <utility>

#include "base/fd.h"
#include "base/scheduler.h"

namespace tensorlease::daemon {

class BriefConnections {
 public:
  explicit BriefConnections(Scheduler& scheduler) : scheduler_(scheduler) {}

  // The caller still owns the socket, and sees a hang-up when its time is over.
  void Add(const Fd& socket);

 private:
  struct Connection {
    // Compares inodes, because the descriptor's number may have been reused.
    bool IsOpen() const { return InodeOf(descriptor) == inode; }
    void HangUp() const;

    int descriptor = -1;
    uint64_t inode = 0;
    // The uid and the pid.
    std::pair<uint32_t, int> peer;
    Timer expiry;
  };

  void EvictOne();

  Scheduler& scheduler_;
  // The oldest is first.
  std::list<Connection> connections_;
  TimePoint next_warning_;
};

}  // namespace tensorlease::daemon
