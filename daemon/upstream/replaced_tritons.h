// A Triton that is stopping releases its ports while it still runs requests. Its successor never
// had their regions, so any fence succeeds there, while the old process can still write. So a fence
// counts only if it was made on the Triton that had the request, or once that process has exited.
#pragma once

#include <utility>
#include <vector>

#include "memory/canary.h"
#include "upstream/registry.h"

namespace tensorlease::daemon {

class ReplacedTritons {
 public:
  ReplacedTritons(Scheduler& scheduler, Registry& registry, Canary& canary)
      : scheduler_(scheduler), registry_(registry), canary_(canary) {}

  // Runs `then` once the Triton that ran at `sent` is known to be the current one, or to have
  // exited.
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
