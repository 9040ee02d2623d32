// gRPC hides a connection's credentials, and tells a call only its descriptor's number. gRPC also
// closes the descriptor when it likes, and a call may still be on its way to us then. Were the
// number given to the next connection, that call would be taken for someone else's. So a number
// that is found closed rests before another user gets it.
#pragma once

#include <map>
#include <optional>

#include "api/peer.h"
#include "base/duration.h"

namespace tensorlease::daemon {

class DescriptorNumbers {
 public:
  static constexpr Duration kRest = std::chrono::seconds(10);

  // A copy of the socket under a number that is safe to use; empty if there is none.
  Fd Assign(const Fd& socket, Peer peer, TimePoint now);

  // Null if the number is no connection's.
  const Peer* Find(int number) const;

 private:
  struct Use {
    Peer peer;
    std::optional<TimePoint> found_closed;
  };

  Fd Search(const Fd& socket, const Caller& caller, TimePoint now);

  std::map<int, Use> uses_;
  // The search goes on from here, so that it does not try each resting number every time.
  int next_ = 0;
  TimePoint next_restart_;
};

}  // namespace tensorlease::daemon
