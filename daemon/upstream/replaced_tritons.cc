#include "upstream/replaced_tritons.h"

namespace tensorlease::daemon {

void ReplacedTritons::WhenAccountedFor(TimePoint sent, Task then) {
  waiting_.emplace_back(sent, std::move(then));
  if (!std::exchange(checking_, true)) {
    next_check_ = scheduler_.After({}, [this] { Check(); });
  }
}

// The result applies only to fences that were made before this check started.
void ReplacedTritons::Check() {
  Waiters waiters = std::exchange(waiting_, {});
  if (closed_ || !canary_.IsMapped()) {
    Conclude(std::move(waiters), /*latest_is_accounted_for=*/true);
    return;
  }
  registry_.Has(canary_.RegionName(), v1::MEMORY_KIND_HOST, std::chrono::seconds(5),
                [this, waiters = std::move(waiters)](const Result<bool>& has_canary) mutable {
                  Conclude(std::move(waiters), has_canary == true);
                });
}

void ReplacedTritons::Conclude(Waiters waiters, bool latest_is_accounted_for) {
  for (auto& [sent, then] : waiters) {
    if (closed_ || (latest_is_accounted_for && !canary_.IsMappedByUpstreamReplacedSince(sent))) {
      scheduler_.Soon(std::move(then));
    } else {
      waiting_.emplace_back(sent, std::move(then));
    }
  }
  checking_ = !waiting_.empty();
  if (checking_) {
    next_check_ = scheduler_.After(std::chrono::milliseconds(50), [this] { Check(); });
  }
}

}  // namespace tensorlease::daemon
