// A Triton that is stopping gives up its ports while it still runs requests. Its successor never
// had their regions, so it agrees to any fence, and the old one writes afterwards. A fence
// therefore counts only if the Triton that had the request made it, or once that one's process has
// gone.
#pragma once

#include <utility>
#include <vector>

#include "broker/canary.h"
#include "upstream/registry.h"

namespace tensorlease::daemon {

class ReplacedTritons {
 public:
  ReplacedTritons(Scheduler& scheduler, Registry& registry, Canary& canary)
      : scheduler_(scheduler), registry_(registry), canary_(canary) {}

  // Runs `then` once the Triton of that time is known to be either the one that answers, or gone.
  void WhenAccountedFor(TimePoint sent, Task then);

  // From now on nothing is waited for.
  void Close() { closed_ = true; }
  bool Idle() const { return !checking_; }

 private:
  using Waiters = std::vector<std::pair<TimePoint, Task>>;

  void Check();
  void Conclude(Waiters waiters, bool latest_is_accounted_for);

  Scheduler& scheduler_;
  Registry& registry_;
  Canary& canary_;
  Waiters waiting_;
  bool checking_ = false;
  bool closed_ = false;
  Timer next_check_;
};

}  // namespace tensorlease::daemon
